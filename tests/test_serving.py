import io
import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tf_robust import PGD, InputError, Linf, Madry, evaluate, export, load

from . import helpers

IMAGES, _ = helpers.blobs(3)

FRESH_PROCESS = """
import json, sys
import numpy as np, tensorflow as tf
path, images = sys.argv[1], np.load(sys.argv[2])
eager = tf.saved_model.load(path)
results = [eager.signatures["serving_default"](images=tf.constant(images[:n])) for n in (1, 3)]
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    graph = tf.compat.v1.saved_model.load(session, ["serve"], path)
    signature = graph.signature_def["serving_default"]
    outputs = {name: tensor.name for name, tensor in signature.outputs.items()}
    results += [session.run(outputs, {signature.inputs["images"].name: images[:n]}) for n in (1, 3)]
assert "tf_robust" not in sys.modules
names = [[name.decode() for name in np.array(r["class_name"])] for r in results]
print(json.dumps([*zip([np.array(r["logits"]).tolist() for r in results], names)]))
"""


def test_a_fresh_process_serves_it_through_both_loaders(tmp_path):
    model, names = helpers.convnet(dropout=0.5), ["cat", "Bär", "猫"]
    model(IMAGES / 100, training=True)
    np.save(tmp_path / "images.npy", IMAGES)
    command = [
        sys.executable,
        "-c",
        FRESH_PROCESS,
        export(model, tmp_path / "m", classes=names),
        tmp_path / "images.npy",
    ]
    results = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    expected = model(IMAGES / 255).numpy()
    assert [len(logits) for logits, _ in results] == [1, 3, 1, 3]
    for logits, class_names in results:
        np.testing.assert_allclose(logits, expected[: len(logits)], atol=1e-5)
        assert class_names == [names[index] for index in np.argmax(logits, 1)]


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_encoded_files_of_any_size_get_the_preprocessing_of_training(tmp_path, channels):
    shape, contents = (8, 8, channels), []
    model = helpers.convnet(shape=shape, head="softmax")
    served = tf.saved_model.load(export(model, tmp_path / "m"))
    expected = []
    for index, (size, kind) in enumerate([((50, 31), "JPEG"), ((5, 6), "PNG"), ((8, 8), "PNG")]):
        Image.fromarray(IMAGES[index]).resize(size).save(buffer := io.BytesIO(), kind)
        (folder := tmp_path / str(index)).mkdir()
        (folder / "image").write_bytes(buffer.getvalue())
        contents.append(buffer.getvalue())
        expected.append(model(load(folder, shape).train.floats())[0])
    outputs = served.signatures["serve_bytes"](images=tf.constant(contents))
    np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-4)


def test_a_subclassed_model_goes_from_training_to_serving(tmp_path):
    model, (images, labels) = helpers.Subclassed(), helpers.blobs(12)
    trainer = Madry(model, PGD(Linf(0.01), 1))
    trainer.compile()
    trainer.fit(images, labels, epochs=2, verbose=0)
    results = evaluate(export(model, tmp_path), images, labels)
    np.testing.assert_equal(results.predictions, np.argmax(model(images / 255), 1))


def test_each_export_adds_a_version_and_a_faulty_one_adds_nothing(tmp_path):
    class Counting(keras.Layer):
        """Behaves differently each time that it is traced."""

        traces = 0

        def call(self, x):
            self.traces += 1
            return x * self.traces

    assert [export(helpers.convnet(), tmp_path).name for _ in range(2)] == ["1", "2"]
    with pytest.raises(InputError, match="differ from the original"):
        export(keras.Sequential([helpers.convnet(), Counting()]), tmp_path, images=IMAGES)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]
