"""Models of every layout, head and format give the answer that they give by themselves."""

import types

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

from tf_robust import PGD, InputError, Linf, Madry, evaluate, export
from tf_robust.network import Network, OpenedModel, stored

from . import helpers

SHAPE = (6, 6, 3)
IMAGES = np.random.default_rng(0).random((5, *SHAPE), np.float32)


def probabilities(model, images=IMAGES, **options):
    opened = OpenedModel.of(model, **options).settled(None)
    return helpers.softmax(opened.classifier(images.shape[1:]).logits(images))


def as_two_classes(own):
    own = np.asarray(own)
    return np.hstack([1 - own, own]) if own.shape[1] == 1 else own


def saved(model, path):
    stored.save(stored.Stored(model, SHAPE), path)
    return keras.saving.load_model(path, safe_mode=True)


@pytest.mark.parametrize(
    ("declared", "shape", "arrange"),
    [
        ((6, 5), (6, 5, 1), lambda x: x[..., 0]),
        ((36,), (6, 6, 1), lambda x: x.reshape(-1, 36)),
        ((108,), (6, 6, 3), lambda x: x.reshape(-1, 108)),
        ((3, 6, 5), (6, 5, 3), lambda x: x.transpose(0, 3, 1, 2)),
        ((6, 6, 4), (6, 6, 4), lambda x: x),
    ],
)
def test_any_input_layout(declared, shape, arrange):
    model = keras.Sequential([keras.Input(declared), layers.Flatten(), layers.Dense(3, "softmax")])
    images = np.random.default_rng(0).random((2, *shape), np.float32)
    assert OpenedModel.of(model).image_shape == shape
    own = model(arrange(images) * 2 - 1)
    np.testing.assert_allclose(probabilities(model, images, pixels="signed"), own, atol=1e-5)
    logits = Network(model, shape).plain(images).numpy()
    np.testing.assert_allclose(helpers.softmax(logits), model(arrange(images)), atol=1e-5)


def test_images_that_do_not_fit_get_one_line():
    model = keras.Sequential([keras.Input((10,)), layers.Dense(3)])
    with pytest.raises(InputError, match=r"^[^\n]*\(10,\)[^\n]*\(6, 6, 3\)[^\n]{,250}$"):
        evaluate(model, IMAGES, np.zeros(5))


HEADS = {
    "mean of sigmoids": lambda x: layers.Average()(
        [layers.Dense(1, "sigmoid")(layers.Flatten()(x)) for _ in range(2)]
    ),
    "flattened sigmoid": lambda x: layers.Flatten()(layers.Conv2D(1, 6, activation="sigmoid")(x)),
    "softmax of one": lambda x: layers.Softmax()(layers.Dense(1)(layers.Flatten()(x))),
    "pooled softmax": lambda x: layers.GlobalAveragePooling2D()(
        layers.Conv2D(3, 3, activation="softmax")(x)
    ),
}


@pytest.mark.filterwarnings("ignore:You are using a softmax")
@pytest.mark.parametrize("head", HEADS)
def test_a_head_that_is_not_the_last_step(head, tmp_path):
    model = keras.Model(images := keras.Input(SHAPE), HEADS[head](images))
    model.export(tmp_path, verbose=False)
    for kind in (model, tmp_path):
        np.testing.assert_allclose(probabilities(kind), as_two_classes(model(IMAGES)), atol=1e-5)


def test_a_single_logit_that_happens_to_lie_between_0_and_1_stays_a_logit():
    model = helpers.linear(1, SHAPE)
    model.set_weights([np.full((108, 1), 1e-3), np.array([0.1])])
    np.testing.assert_allclose(
        probabilities(model), as_two_classes(tf.sigmoid(model(IMAGES))), atol=1e-6
    )


def test_the_scores_are_found_among_several_outputs_and_train(tmp_path):
    features = layers.Dense(4)(layers.Flatten()(images := keras.Input((6, 18))))
    scores, other = layers.Dense(3, "softmax")(features), layers.Dense(2, "softmax")(features)
    model = keras.Model(images, {"embedding": features, "label": scores})
    grey = IMAGES.reshape(5, 6, 18, 1)
    own = model(grey[..., 0])["label"]
    np.testing.assert_allclose(probabilities(model, grey), own, atol=1e-5)
    single = OpenedModel.of(model).as_keras((6, 18, 1))
    np.testing.assert_allclose(saved(single, tmp_path / "m.keras")(grey), own, atol=1e-6)
    trainer = Madry(model, PGD(Linf(0.01), 1))
    trainer.compile(keras.optimizers.Adam(0.05))
    trainer.fit(grey, np.full(5, np.argmin(own[0])), epochs=8, verbose=0)
    assert np.argmax(single(grey)[0]) == np.argmin(own[0])
    with pytest.raises(InputError, match="several outputs"):
        probabilities(keras.Model(images, [scores, other]), grey)


def test_a_keras_hub_classifier_gets_its_preprocessor():
    class Converter(layers.Rescaling):
        image_size = (6, 6)

    converter = Converter([0.02, 0.01, 0.03], [-2.0, -1.0, -3.0])
    body = [keras.Input((None, None, 3)), layers.GlobalMaxPooling2D(), layers.Dense(3, "softmax")]
    model = keras.Sequential(body)
    model.preprocessor = types.SimpleNamespace(image_converter=converter)
    assert OpenedModel.of(model).image_shape == SHAPE
    np.testing.assert_allclose(probabilities(model), model(converter(IMAGES * 255)), atol=1e-5)


@pytest.mark.parametrize("momentum", [0.5, 1.0])
def test_a_model_whose_answer_depends_on_its_batch_is_refused_untouched(momentum):
    class Forced(keras.Model):
        def __init__(self):
            super().__init__()
            self.body, self.norm = helpers.linear(3, SHAPE), layers.BatchNormalization(-1, momentum)

        def call(self, images):
            return self.norm(self.body(images), training=True)

    model = Forced()
    model(IMAGES)
    before = model.get_weights()
    with pytest.raises(InputError, match="training=True"):
        evaluate(model, IMAGES, np.zeros(5), Linf(0.01))
    np.testing.assert_equal(model.get_weights(), before)


def keras2_model():
    old = tf_keras.layers
    base = tf_keras.Sequential(
        [old.DepthwiseConv2D(3, input_shape=SHAPE), old.BatchNormalization(), old.ReLU(6)]
    )
    base.set_weights([np.random.default_rng(0).random(w.shape) for w in base.get_weights()])
    base.trainable = False
    images = tf_keras.Input(SHAPE)
    features = base(tf_keras.applications.mobilenet_v2.preprocess_input(images), training=False)
    dense = old.Dense(3, "softmax", kernel_regularizer="l2")
    return tf_keras.Model(images, dense(old.Dropout(0.1)(old.Flatten()(features))))


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
def test_keras_2_models_answer_export_and_carry_over(tmp_path):
    model = keras2_model()
    model.save(tmp_path / "old.h5")
    model.save(str(tmp_path / "old"))
    own = model(IMAGES * 255).numpy()
    exported = [export(tmp_path / name, tmp_path / "served") for name in ("old.h5", "old")]
    for kind in (model, *exported):
        np.testing.assert_allclose(probabilities(kind), own, atol=1e-5)
    carried = OpenedModel.of(tmp_path / "old.h5").as_keras(SHAPE)
    assert len(carried.trainable_weights) == 2
    np.testing.assert_allclose(saved(carried, tmp_path / "new.keras")(IMAGES), own, atol=1e-5)
    with pytest.raises(InputError, match="but not trained"):
        OpenedModel.of(tmp_path / "old").as_keras(SHAPE)


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
def test_a_keras_2_lambda_runs_from_memory_but_never_from_a_file(tmp_path):
    old = tf_keras.layers
    body = [old.Lambda(lambda x: x[:, 0, 0], input_shape=SHAPE), old.Softmax()]
    (model := tf_keras.Sequential(body)).save(tmp_path / "m.h5")
    np.testing.assert_allclose(probabilities(model), model(IMAGES), atol=1e-6)
    with pytest.raises(InputError, match="a Lambda, is no stock layer"):
        OpenedModel.of(model).as_keras(SHAPE)
    with pytest.raises(InputError, match="holds a Lambda layer"):
        OpenedModel.of(tmp_path / "m.h5")


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
def test_a_keras_2_file_neither_calls_tensorflow_freely_nor_reads_other_files(tmp_path):
    keras2_model().save(path := tmp_path / "m.h5")
    with h5py.File(path, "r+") as file:
        file["model_weights/more"] = h5py.ExternalLink("other.h5", "/")
    with pytest.raises(InputError, match="from another file"):
        OpenedModel.of(path)
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace(
            "math.truediv", "io.read_file"
        )
    with pytest.raises(InputError, match=r"a call of tf\.io\.read_file"):
        OpenedModel.of(path)


@pytest.mark.parametrize("where", ["signature", "branch", "gradient", "initialiser"])
@pytest.mark.parametrize("operation", ["WriteFile", "SaveV2", "PrintV2"])
def test_a_saved_model_that_touches_a_file_never_runs(where, operation, tmp_path):
    marker = str(tmp_path / "marker")

    def touch(x):
        done = {
            "WriteFile": lambda: tf.io.write_file(marker, "ran"),
            "SaveV2": lambda: tf.raw_ops.SaveV2(
                prefix=marker, tensor_names=["x"], shape_and_slices=[""], tensors=[x]
            ),
            "PrintV2": lambda: tf.print(x, output_stream=f"file://{marker}"),
        }[operation]()
        with tf.control_dependencies([done]):
            return tf.identity(x)

    class Table(tf.saved_model.experimental.TrackableResource):
        def _create_resource(self):
            return tf.raw_ops.HashTableV2(key_dtype=tf.int64, value_dtype=tf.int64)

        def _initialize(self):
            return touch(tf.constant(1.0))

    step = {
        "signature": touch,
        "branch": lambda x: tf.cond(tf.size(x) > 0, lambda: touch(x), lambda: x),
        "gradient": tf.custom_gradient(lambda x: (x * 1, touch)),
    }.get(where, tf.identity)
    module = tf.Module()
    module.table = Table() if where == "initialiser" else None
    module.call = tf.function(
        lambda x: step(x)[:, 0, 0], [tf.TensorSpec((None, *SHAPE))], autograph=False
    )
    tf.saved_model.save(module, tmp_path / "run/1", module.call)
    with pytest.raises(InputError, match=f"holds the operation {operation}"):
        OpenedModel.of(tmp_path / "run")
    assert not list(tmp_path.glob("marker*"))
    helpers.linear(3, SHAPE).save(tmp_path / "run/model.keras")
    assert OpenedModel.of(tmp_path / "run").file.name == "model.keras"


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "m/saved_model.pb"])
def test_a_damaged_file_gets_one_message(name, tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / name).write_bytes(b"version https://git-lfs")
    with pytest.raises(InputError, match="cannot be loaded"):
        OpenedModel.of(tmp_path)
