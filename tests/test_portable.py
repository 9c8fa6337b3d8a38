"""LiteRT and ONNX files: writing them, reading them, and attacking what ships."""

import zipfile
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from tf_robust import InputError, Linf, evaluate, export, predict

from . import helpers

IMAGES, LABELS = helpers.blobs(24)
NAMES = ["cat", "Bär", "猫"]


def in_own_runtime(path, images):
    if path.suffix == ".onnx":
        return onnxruntime.InferenceSession(path).run(["logits"], {"images": images})[0]
    return Interpreter(str(path)).get_signature_runner()(images=images)["logits"]


@pytest.mark.parametrize("name", ["m.tflite", "m.onnx"])
def test_a_file_answers_as_the_model_does_and_carries_its_names(name, tmp_path):
    centre = keras.layers.Normalization(mean=0.5, variance=0.25)
    extras = [keras.layers.RandomFlip(), keras.layers.Rescaling(1 / 255), centre]
    model = keras.Sequential([keras.Input(helpers.SHAPE), *extras, helpers.convnet(dropout=0.5)])
    path, expected = (
        export(model, tmp_path / name, classes=NAMES),
        model(np.float32(IMAGES), training=False),
    )
    np.testing.assert_allclose(in_own_runtime(path, np.float32(IMAGES / 255)), expected, atol=1e-5)
    helpers.write_folders(tmp_path / "photos", IMAGES[:6], [0] * 6, "a")
    answers = [found.class_name for found in predict(path, tmp_path / "photos")]
    assert answers == [NAMES[index] for index in np.argmax(expected[:6], 1)]
    assert name == "m.onnx" or zipfile.ZipFile(path).read("labels.txt").decode().split() == NAMES


def test_an_int8_file_is_attacked_through_its_source_and_verified_on_itself(tmp_path):
    model, images, labels = helpers.linear_problem(classes=3)
    truth = helpers.exact_distances(model, images, labels, "linf")
    threat = Linf(helpers.splitting_radius(truth))
    path = export(model, tmp_path / "m.tflite", quantize="int8", images=(images, labels))
    assert np.int8 in [tensor["dtype"] for tensor in Interpreter(str(path)).get_tensor_details()]
    options = {"suite": "fast", "keep_adversarial": True}
    (found,) = evaluate(path, images, labels, threat, sources=[model], **options).threats
    assert found.robust_accuracy == found.robust.mean()
    assert found.robust[truth > 1.1 * threat.epsilon].all()
    assert not found.robust[truth < 0.9 * threat.epsilon].any()
    answers = in_own_runtime(path, found.adversarial).argmax(1)
    np.testing.assert_equal(answers == labels, found.robust)
    with pytest.raises(InputError, match="cannot have come from it"):
        evaluate(path, images, labels, threat, sources=[helpers.linear(3, scale=-1)], suite="fast")


def test_a_plain_function_gets_a_black_box_figure_that_is_never_called_robust():
    model, images, labels = helpers.linear_problem(classes=2)
    truth = helpers.exact_distances(model, images, labels, "linf")
    kernel, bias = model.get_weights()
    threat = Linf(helpers.splitting_radius(truth))
    results = evaluate(
        lambda x: helpers.softmax(x.reshape(len(x), -1) @ kernel + bias),
        *(images, labels, threat),
        suite="fast",
        require="robust>=0",
    )
    np.testing.assert_equal(results.threats[0].robust, truth > threat.epsilon)
    (entry,) = results.to_dict()["threats"]
    assert (entry["robust_accuracy"], results.robust_accuracy, results.passed) == (
        None,
        None,
        False,
    )
    assert entry["black_box_accuracy"] == np.mean(truth > threat.epsilon)
    assert "black-box" in str(results)
    assert "robust accuracy of" not in str(results)


def test_a_strangers_file_with_uint8_input_and_a_batch_of_one_is_read(tmp_path):
    model = helpers.linear(3, helpers.SHAPE, scale=0.2, head="softmax")
    kernel, bias = model.get_weights()
    one = tf.function(lambda x: tf.nn.softmax(tf.reshape(2 * x - 1, (1, -1)) @ kernel + bias))
    traced = one.get_concrete_function(tf.TensorSpec((1, *helpers.SHAPE)))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module())
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([np.float32(x[None] / 255)] for x in IMAGES)
    converter.inference_input_type = converter.inference_output_type = tf.uint8
    (tmp_path / "m.tflite").write_bytes(converter.convert())
    answers = np.argmax(model(IMAGES / 127.5 - 1), 1)
    assert evaluate(tmp_path / "m.tflite", IMAGES, answers).clean_accuracy > 0.9


def exotic():
    layer = keras.layers.Lambda(lambda x: tf.math.bessel_i0e(x))
    return keras.Sequential([keras.Input(helpers.SHAPE), layer, helpers.convnet()])


@pytest.mark.parametrize(
    ("make", "name", "options", "message"),
    [
        (exotic, "m.tflite", {}, "LiteRT cannot hold this model: it lacks BesselI0e"),
        (exotic, "m.onnx", {}, "ONNX cannot hold this model: it lacks BesselI0e"),
        (helpers.convnet, "m.tflite", {"quantize": "int8"}, "needs `images`"),
        (helpers.convnet, "m.onnx", {"quantize": "int8"}, "needs format='litert'"),
        (helpers.convnet, "m.keras", {"format": "onnx"}, "ends in .onnx"),
    ],
)
def test_a_failed_export_gets_one_message_and_leaves_no_file(
    make, name, options, message, tmp_path
):
    with pytest.raises(InputError, match=message):
        export(make(), tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_keeps_the_earlier_file(tmp_path, monkeypatch):
    (path := tmp_path / "m.onnx").write_text("earlier")

    def fill_up(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(OSError, match="No space"):
        export(helpers.convnet(), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
