"""Activations, LayerNorm and unusual convolutions, in the forms that are fastest on a CPU.

Each is as exact as its type. Where one has a gradient of its own, that equals the gradient of its
operations, so the repaired backward pass may use either.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_robust import runtime
from tf_robust.network import fusing
from tf_robust.runtime import hardware

_Differentiated = tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]

_WIDEST_KERNEL = 13
"""The most columns for which oneDNN has AVX2 code to compute a kernel's gradient."""
_LOG_PEAK = -0.5 * math.log(2 * math.pi)
"""The logarithm of the normal density at zero."""
_FLAT_FROM = 4.0
"""Beyond this the normal distribution function is 0 or 1, as far as bfloat16 can tell."""
_MOST_POSITIONS = 64
"""On larger maps the matrix of a depthwise convolution is mostly zeros."""


def gelu(inputs: tf.Tensor) -> tf.Tensor:
    """The exact GELU. Its gradient reuses the forward pass, which halves the passes over memory."""
    if runtime.current().compiles:
        return tf.nn.gelu(inputs)
    return tf.custom_gradient(_fused_gelu if fusing.is_worthwhile(inputs) else _gelu)(inputs)


def silu(inputs: tf.Tensor) -> tf.Tensor:
    """SiLU. Where its gradient can be compiled, that takes one pass over memory instead of five."""
    return (tf.custom_gradient(_fused_silu) if fusing.is_worthwhile(inputs) else tf.nn.silu)(inputs)


def standardized(rows: tf.Tensor, epsilon: float) -> tf.Tensor:
    """Each row less its mean, over its standard deviation."""

    def standardize(x: tf.Tensor) -> _Differentiated:
        centred = x - _row_mean(x)
        scale = tf.math.rsqrt(_row_mean(tf.square(centred)) + epsilon)
        y = centred * scale
        return y, lambda slope: (slope - _row_mean(slope) - y * _row_mean(slope * y)) * scale

    return tf.custom_gradient(standardize)(rows)


def suits_matrices(layer: Any, shape: tf.TensorShape) -> bool:
    """Whether the `DepthwiseConv2D` `layer` is faster as `by_matrices` on inputs of `shape`."""
    plain = layer.strides == layer.dilation_rate == (1, 1) and layer.depth_multiplier == 1
    if not (plain and layer.padding == "same" and shape[1:].is_fully_defined()):
        return False
    return bool(shape[1] * shape[2] <= min(_MOST_POSITIONS, 2 * math.prod(layer.kernel_size)))


def as_matrices(kernel: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """For each channel of a depthwise `kernel`, the matrix from input to output positions."""
    down, across = _taps(kernel.shape[0], height), _taps(kernel.shape[1], width)
    places = np.einsum("aio,bjp->abijop", down, across).reshape(len(down) * len(across), -1)
    taps = tf.reshape(kernel, [len(places), -1])
    matrices = tf.matmul(taps, tf.constant(places, kernel.dtype), transpose_a=True)
    return tf.reshape(matrices, [-1, height * width, height * width])


def by_matrices(inputs: tf.Tensor, matrices: tf.Tensor) -> tf.Tensor:
    """The depthwise convolution whose kernel `as_matrices` gave `matrices`."""
    channels, positions, _ = matrices.shape
    planes = tf.transpose(tf.reshape(inputs, [-1, channels]))
    planes = tf.matmul(tf.reshape(planes, [channels, -1, positions]), matrices)
    return tf.reshape(tf.transpose(tf.reshape(planes, [channels, -1])), [-1, *inputs.shape[1:]])


def suits_patches(layer: Any, shape: tf.TensorShape) -> bool:
    """Whether the `Conv2D` `layer` cuts inputs of `shape` into patches that do not overlap."""
    plain = layer.groups == 1 and layer.dilation_rate == (1, 1)
    if not (plain and layer.kernel_size == layer.strides != (1, 1)):
        return False
    if not shape[1:].is_fully_defined():
        return False
    whole = shape[1] % layer.strides[0] == shape[2] % layer.strides[1] == 0
    return bool(whole or layer.padding == "valid")


def by_patches(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """The convolution whose strides are its `kernel`'s size, as one matrix product."""
    high, wide, channels, filters = kernel.shape
    down, across = inputs.shape[1] // high, inputs.shape[2] // wide
    if inputs.shape[1:3] != (down * high, across * wide):
        inputs = inputs[:, : down * high, : across * wide]
    patches = tf.transpose(tf.reshape(inputs, [-1, high, across, wide * channels]), [0, 2, 1, 3])
    rows = tf.reshape(patches, [-1, high * wide * channels])
    return tf.reshape(rows @ tf.reshape(kernel, [-1, filters]), [-1, down, across, filters])


def suits_strips(layer: Any, shape: tf.TensorShape) -> bool:
    """Whether oneDNN would take a hundredfold too long over the gradient of the layer's kernel."""
    plain = layer.groups == 1 and layer.dilation_rate == (1, 1) and shape[1:].is_fully_defined()
    return bool(plain and layer.kernel_size[1] > _WIDEST_KERNEL and hardware.has_avx2_alone())


def by_strips(layer: Any, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """The convolution of `layer`, as a sum over narrow strips of its `kernel`."""
    if layer.padding == "same":
        axes = zip(inputs.shape[1:3], layer.kernel_size, layer.strides, strict=True)
        margins = [max(taps - 1 - (side - 1) % stride, 0) for side, taps, stride in axes]
        inputs = tf.pad(inputs, [(0, 0), *((m // 2, m - m // 2) for m in margins), (0, 0)])
    width = kernel.shape[1]
    spare, parts = inputs.shape[2] - width, []
    for start in range(0, width, _WIDEST_KERNEL):
        end = min(start + _WIDEST_KERNEL, width)
        strip = inputs[:, :, start : end + spare], kernel[:, start:end]
        parts.append(tf.nn.conv2d(*strip, layer.strides, "VALID"))
    return tf.add_n(parts)


def _gelu(x: tf.Tensor) -> _Differentiated:
    scaled = x * math.sqrt(0.5)
    share = 0.5 * tf.math.erf(scaled) + 0.5

    def gradient(slope: tf.Tensor) -> tf.Tensor:
        # Without this the density is computed early, and waits in memory for the backward pass.
        with tf.control_dependencies([slope]):
            density = tf.exp(_LOG_PEAK - tf.square(scaled))
        return slope * (share + x * density)

    return x * share, gradient


def _fused_gelu(x: tf.Tensor) -> _Differentiated:
    value = fusing.compiled(_gelu_value)(tf.stop_gradient(x))
    return value, lambda slope: fusing.compiled(_gelu_back)(slope, x)


def _gelu_value(x: tf.Tensor) -> tf.Tensor:
    wide = tf.cast(x, tf.float32)
    share = _rising(_normal_share, wide) if x.dtype == tf.bfloat16 else _normal_share(wide)
    return tf.cast(wide * share, x.dtype)


def _gelu_back(slope: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    wide = tf.cast(x, tf.float32)
    own = _rising(_gelu_slope, wide) if x.dtype == tf.bfloat16 else _gelu_slope(wide)
    return tf.cast(tf.cast(slope, tf.float32) * own, x.dtype)


def _fused_silu(x: tf.Tensor) -> _Differentiated:
    return tf.nn.silu(x), lambda slope: fusing.compiled(_silu_back)(slope, x)


def _silu_back(slope: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    wide = tf.cast(x, tf.float32)
    share = tf.sigmoid(wide)
    return tf.cast(tf.cast(slope, tf.float32) * share * (1 + wide * (1 - share)), x.dtype)


def _normal_share(x: tf.Tensor) -> tf.Tensor:
    return 0.5 * tf.math.erf(x * math.sqrt(0.5)) + 0.5


def _gelu_slope(x: tf.Tensor) -> tf.Tensor:
    return _normal_share(x) + x * tf.exp(_LOG_PEAK - 0.5 * tf.square(x))


def _rising(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """A polynomial for a `function` that goes from 0 to 1, and is symmetric about (0, 1/2).

    It errs by less than bfloat16's rounding, and takes half the time of `erf` and `exp`.
    """
    nodes = np.polynomial.chebyshev.chebpts2(64)
    with tf.init_scope():
        values = function(tf.constant(_FLAT_FROM * nodes)).numpy() - 0.5
    odd = np.linalg.lstsq(nodes[:, None] ** np.arange(1, 18, 2), values)[0]
    odd *= 0.5 / odd.sum()  # The ends must be 0 and 1, since large inputs multiply them.
    unit = tf.clip_by_value(x / _FLAT_FROM, -1.0, 1.0)
    return 0.5 + unit * tf.math.polyval(odd[::-1].tolist(), tf.square(unit))


def _row_mean(rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(rows, 1, keepdims=True)


def _taps(count: int, length: int) -> np.ndarray:
    """Whether each tap joins each input to each output, along one axis with "same" padding."""
    tap, source, target = np.ogrid[:count, :length, :length]
    return np.asarray(source == target + tap - (count - 1) // 2, np.float32)
