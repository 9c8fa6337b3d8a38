import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

from tf_robust import InputError, models
from tf_robust.ground.rng import Rng
from tf_robust.network import Network, all_layers, pixels_of, stored
from tf_robust.network.backward import Backward

from . import helpers

IMAGES = tf.constant(helpers.blobs(6)[0] / 255, tf.float32)


def nested():
    normalise = layers.Normalization(mean=[0.4, 0.5, 0.6], variance=[0.1, 0.2, 0.3])
    return keras.Sequential([keras.Input(helpers.SHAPE), normalise, helpers.convnet()])


def grouped():
    body = [keras.Input(helpers.SHAPE), layers.Conv2D(6, 3, padding="same", groups=3)]
    for convolution in (
        layers.DepthwiseConv2D(3, 2, "same", depth_multiplier=2),
        layers.Conv2D(8, 3, groups=2),
    ):
        body += [convolution, layers.BatchNormalization(momentum=0.5), layers.ReLU(6)]
    return keras.Sequential([*body, layers.Flatten(), layers.Dense(3)])


def with_statistics(make):
    model = make()
    model(IMAGES * 2, training=True)
    return model


MAKERS = [
    helpers.convnet,
    nested,
    grouped,
    helpers.Subclassed,
    lambda: models.resnet18(helpers.SHAPE, 3, width=4),
]


def with_gradient(function):
    with tf.GradientTape() as tape:
        tape.watch(images := tf.identity(IMAGES))
        logits = function(images)
        loss = logits * [1, -2, 0.5]
    return logits, tape.gradient(loss, images)


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(tf.float32, 1e-4), (tf.bfloat16, 0.3)])
def test_the_fast_path_matches_keras_and_changes_nothing(make, dtype, tolerance):
    model = with_statistics(make)
    network, before = Network(model, helpers.SHAPE, dtype), model.get_weights()
    fast = tf.function(lambda: with_gradient(network.frozen()))
    for ours, theirs in zip(fast(), with_gradient(model), strict=True):
        assert np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs)
    convolutions = [
        op for op in fast.get_concrete_function().graph.get_operations() if op.type == "Conv2D"
    ]
    assert {op.outputs[0].dtype for op in convolutions} == {dtype}
    np.testing.assert_equal(model.get_weights(), before)
    assert not any("call" in vars(layer) for layer in all_layers(model))


def test_a_training_pass_matches_keras():
    model, twin = helpers.convnet(), helpers.convnet()
    twin.set_weights(model.get_weights())
    network = Network(model, helpers.SHAPE)
    logits = tf.function(lambda: network.training(IMAGES, Rng(0)))()
    np.testing.assert_allclose(logits, twin(IMAGES, training=True), atol=1e-4)
    helpers.assert_same_weights(model, twin, atol=1e-6)


def test_batch_statistics_are_used_without_being_kept():
    model = helpers.convnet(dropout=0.0)
    network, before = Network(model, helpers.SHAPE), model.get_weights()
    logits = tf.function(lambda: network.frozen(batch_statistics=True)(IMAGES))()
    np.testing.assert_equal(model.get_weights(), before)
    np.testing.assert_allclose(logits, model(IMAGES, training=True), atol=1e-4)


def test_a_mixed_precision_model_is_verified_in_float32():
    model = helpers.convnet()
    expected = model(IMAGES)
    for layer in model.layers:
        layer.dtype_policy = "mixed_bfloat16"
    np.testing.assert_allclose(Network(model, helpers.SHAPE).plain(IMAGES), expected, atol=1e-6)
    assert model.layers[0].dtype_policy.name == "mixed_bfloat16"


@given(
    size=st.tuples(st.integers(7, 13), st.integers(7, 13)),
    taps=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    stride=st.integers(1, 4),
    channels=st.sampled_from([1, 3, 8]),
    padding=st.sampled_from(["same", "valid"]),
)
def test_backward_is_the_input_gradient(size, taps, stride, channels, padding):
    images, kernel = tf.random.normal((2, *size, channels)), tf.random.normal((*taps, channels, 2))
    with tf.GradientTape() as tape:
        tape.watch(images)
        outputs = tf.nn.conv2d(images, kernel, stride, padding.upper())
    upstream = tf.random.normal(outputs.shape)
    backward = Backward(layers.Conv2D(2, taps, stride, padding), kernel, size)
    np.testing.assert_allclose(
        backward(upstream), tape.gradient(outputs, images, upstream), atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "options", "millions"),
    [
        ("resnet18", {}, 11.17),
        ("resnet50", {}, 23.52),
        ("preact_resnet18", {}, 11.17),
        ("wide_resnet", {"depth": 34, "widen": 10}, 46.16),
        ("wide_resnet", {"depth": 40, "widen": 2}, 2.24),
        ("densenet", {}, 1.06),
    ],
)
def test_networks_have_their_published_sizes(name, options, millions):
    model = models.ZOO[name]((32, 32, 3), 10, **options)
    assert sum(np.prod(w.shape) for w in model.trainable_weights) / 1e6 == pytest.approx(
        millions, abs=0.006
    )


@pytest.mark.parametrize(
    ("name", "shape", "features"),
    [
        ("lenet", (32, 32, 3), 1024),
        ("all_conv", (32, 32, 3), 192),
        ("densenet", (32, 32, 3), 456),
        ("resnext29", (9, 9, 3), 1024),
        ("alexnet", (64, 70, 3), 4096),
        ("small_cnn", (101, 47, 1), 128),
        ("preact_resnet18", (67, 99, 1), 512),
    ],
)
def test_networks_take_any_size_and_have_the_papers_features(name, shape, features):
    model = models.ZOO[name](shape, 7)
    assert model(np.zeros((1, *shape))).shape == (1, 7)
    assert models.encoder_of(model).output_shape == (None, features)


@pytest.mark.parametrize("make", [helpers.convnet, nested])
def test_an_encoder_and_its_head_make_the_model(make):
    model = make()
    features = models.encoder_of(model)(IMAGES)
    np.testing.assert_allclose(models.last_dense(model)(features), model(IMAGES), atol=1e-6)


@pytest.mark.parametrize(
    ("pixels", "mode"), [("signed", "tf"), ("imagenet", "torch"), ("caffe", "caffe")]
)
def test_pixel_scalings_are_those_of_keras_applications(pixels, mode):
    expected = keras.applications.imagenet_utils.preprocess_input(IMAGES.numpy() * 255, mode=mode)
    np.testing.assert_allclose(
        models.with_pixels(layers.Identity(), pixels, helpers.SHAPE)(IMAGES), expected, atol=1e-4
    )


def test_a_stored_model_keeps_its_class_names_and_loads_in_stock_keras(tmp_path):
    model, path = helpers.convnet(), tmp_path / "model.keras"
    stored.save(stored.Stored(model, helpers.SHAPE, ["a", "é", "<b>"]), path)
    assert stored.load(path).classes == ["a", "é", "<b>"]
    helpers.assert_same_weights(keras.saving.load_model(path), model)


def test_a_file_that_holds_code_is_refused(tmp_path):
    keras.Sequential([keras.Input(helpers.SHAPE), layers.Lambda(lambda x: x)]).save(
        tmp_path / "m.keras"
    )
    with pytest.raises(InputError, match="Lambda"):
        stored.load(tmp_path / "m.keras")


@pytest.mark.parametrize(
    ("options", "features"),
    [({}, 1024), ({"include_top": False}, 576), ({"include_top": False, "pooling": "avg"}, 576)],
)
def test_a_frozen_keras_application_gets_a_new_head_and_keeps_the_rest(options, features):
    model = keras.applications.MobileNetV3Small((32, 32, 3), weights=None, **options)
    model.trainable = False
    renewed = models.with_new_head(models.with_pixels(model, "0-255"), 7)
    assert [tuple(weight.shape) for weight in renewed.trainable_weights] == [(features, 7), (7,)]
    assert len(renewed.non_trainable_weights) == len(model.weights) - 2 * (not options)


@pytest.mark.parametrize(
    ("first", "pixels"),
    [
        ([], "0-1"),
        ([layers.RandomFlip(), layers.Rescaling(1 / 127.5, -1)], "0-255"),
        ([layers.Normalization(mean=120.0, variance=58.0**2)], "0-255"),
        ([layers.Lambda(lambda x: x * 255), layers.Rescaling(1 / 255)], "0-1"),
    ],
)
def test_a_model_for_pixels_up_to_255_is_known_by_what_it_does(first, pixels):
    assert pixels_of(keras.Sequential([*first, helpers.convnet()]), helpers.SHAPE) == pixels
