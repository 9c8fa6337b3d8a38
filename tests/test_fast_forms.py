"""The rearranged arithmetic of the fast path and of Muon, against float64."""

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

from tf_robust import Runtime, optimizers
from tf_robust.ground.rng import Rng
from tf_robust.network import formulas
from tf_robust.network.pairing import never_alone
from tf_robust.network.runner import Runner
from tf_robust.runtime import hardware


@pytest.mark.parametrize(
    ("activation", "law", "calls"),
    [(formulas.gelu, scipy.stats.norm, 2), (formulas.silu, scipy.stats.logistic, 1)],
)
@pytest.mark.parametrize(("dtype", "rounding"), [(tf.float32, 2e-6), (tf.bfloat16, 2**-8)])
def test_a_fused_activation_is_as_exact_as_its_type(activation, law, calls, dtype, rounding):
    inputs = tf.cast(np.sinh(np.linspace(-5, 5, 1 << 17)), dtype)

    @tf.function
    def with_slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = activation(x)
        return y, tape.gradient(y, x)

    x = inputs.numpy().astype(float)
    truths = x * law.cdf(x), law.cdf(x) + x * law.pdf(x)
    for ours, truth in zip(with_slope(inputs), truths, strict=True):
        np.testing.assert_allclose(ours.numpy().astype(float), truth, rounding, rounding / 2)
    graph = with_slope.get_concrete_function(inputs).graph
    assert [op.type for op in graph.get_operations()].count("PartitionedCall") == calls


@pytest.mark.parametrize("shape", [(12, 5), (256, 128), (128, 300)])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.06)])
def test_muon_steps_along_a_polynomial_of_the_singular_values(shape, precision, tolerance):
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    values = 1 / np.arange(1, min(shape) + 1)
    kernel = keras.Variable(np.zeros(shape, np.float32), name="kernel")
    with Runtime(precision=precision):
        gradient = tf.constant(left * values @ right, tf.float32)
        optimizers.Muon(1.0, dense=True).apply([gradient], [kernel])
    values /= np.linalg.norm(values)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    error = np.linalg.norm(kernel.numpy() + left * values @ right)
    assert error < tolerance * np.linalg.norm(values)


def windows(images, taps, margin):
    padded = np.pad(images, [(0, 0), (margin, margin), (margin, margin), (0, 0)])
    return np.lib.stride_tricks.sliding_window_view(padded, (taps, taps), (1, 2))


@pytest.mark.parametrize(
    ("batch", "size", "taps", "padding"),
    [
        (44, (4, 7), 3, "same"),
        (20, (6, 11), 3, "same"),
        (8, (11, 15), 5, "valid"),
        (None, (8, 11), 5, "same"),
        (None, (6, 6), 3, "valid"),
    ],
)
def test_winograd_is_the_convolution_and_its_gradients(batch, size, taps, padding):
    rng, margin = np.random.default_rng(0), taps // 2 * (padding == "same")
    layer = keras.layers.Conv2D(160, taps, padding=padding, bias_initializer="random_normal")
    runner = Runner(keras.Sequential([keras.Input((*size, 128)), layer]))
    images, kernel = rng.normal(size=(batch or 3, *size, 128)), layer.kernel.numpy().astype(float)
    outputs = np.tensordot(windows(images, taps, margin), kernel, [(4, 5, 3), (0, 1, 2)])
    slope = rng.normal(size=outputs.shape)
    truths = (
        outputs + layer.bias.numpy(),
        np.tensordot(
            windows(slope, taps, taps - 1 - margin), kernel[::-1, ::-1], [(4, 5, 3), (0, 1, 3)]
        ),
        np.tensordot(windows(images, taps, margin), slope, [(0, 1, 2)] * 2).transpose(1, 2, 0, 3),
        slope.sum((0, 1, 2)),
    )

    @tf.function(input_signature=[tf.TensorSpec((batch, *a.shape[1:])) for a in (images, slope)])
    def passes(x, upstream):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = runner.training(x, Rng(0))
        return y, *tape.gradient(y, [x, *layer.weights], upstream)

    for ours, truth in zip(passes(images, slope), truths, strict=True):
        np.testing.assert_allclose(ours, truth, atol=1e-4 * truth.std())
    kinds = {op.type for op in passes.get_concrete_function().graph.get_operations()}
    assert ("Conv2D" in kinds, "PartitionedCall" in kinds) == (False, bool(batch))
    if not batch:  # A replica's share of a batch can be empty.
        _, of_images, of_kernel, _ = passes(images[:0], slope[:0])
        assert of_images.shape == images[:0].shape
        assert not of_kernel.numpy().any()


@pytest.mark.parametrize(
    ("size", "taps", "strides", "padding"),
    [((21, 30), 14, 7, "same"), ((9, 33), (3, 28), (1, 2), "same"), ((17, 22), 15, 4, "valid")],
)
def test_a_wide_kernel_goes_in_strips_with_avx2_alone(size, taps, strides, padding, monkeypatch):
    monkeypatch.setattr(hardware, "has_avx2_alone", lambda: True)
    layer = keras.layers.Conv2D(4, taps, strides, padding, bias_initializer="random_normal")
    model = keras.Sequential([keras.Input((*size, 3)), layer])
    images = tf.random.stateless_normal((2, *size, 3), (0, 0))
    traced = tf.function(lambda x: Runner(model).training(x, Rng(0))).get_concrete_function(images)
    np.testing.assert_allclose(traced(images), model(images), atol=1e-5)
    widths = [op.inputs[1].shape[1] for op in traced.graph.get_operations() if op.type == "Conv2D"]
    assert max(widths) == 13


@pytest.mark.parametrize("batch", [None, 1])
def test_with_avx2_alone_no_image_is_convolved_by_itself(batch, monkeypatch):
    monkeypatch.setattr(hardware, "has_avx2_alone", lambda: True)

    @tf.function(input_signature=[tf.TensorSpec((batch, 2))])
    def with_slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = never_alone(lambda x: x * tf.cast(tf.shape(x)[0], tf.float32))(x)
        return y, tape.gradient(y, x)

    for count, seen in [(1, 2)] if batch else [(0, 0), (1, 2), (2, 2), (3, 3)]:
        np.testing.assert_equal(
            np.array(with_slope(tf.ones((count, 2)))), np.full((2, count, 2), seen)
        )
