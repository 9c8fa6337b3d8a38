"""A convolution's input gradient, computed as a forward convolution.

Attacks spend half their time on input gradients, and oneDNN's own kernel for them pads the
channels to a whole vector: up to 16 times the work in a network's first layer. Here one forward
convolution writes a whole block of input pixels into the channel axis instead.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

_VECTOR = 16
"""Channels that the CPU works on at once."""


class _Axis(NamedTuple):
    taps: np.ndarray
    """For each tap of the new kernel and each offset in a block, a tap of the old one."""
    padding: tuple[int, int]


class Backward:
    """The input gradient of a `Conv2D` `layer` with a fixed `kernel`, on inputs of `size`."""

    def __init__(self, layer: Any, kernel: tf.Tensor, size: tuple[int, int]) -> None:
        self._size, stride = size, layer.strides[0]
        self._channels = kernel.shape[2]
        self._block = stride
        while (2 * self._block) ** 2 * self._channels <= _VECTOR:
            self._block *= 2
        self._stride = self._block // stride
        down, across = (
            _axis(length, taps, stride, self._block, layer.padding == "same")
            for length, taps in zip(size, layer.kernel_size, strict=True)
        )
        self._padding = [(0, 0), down.padding, across.padding, (0, 0)]
        kernel = tf.pad(kernel, [(0, 1), (0, 1), (0, 0), (0, 0)])
        kernel = tf.gather(tf.gather(kernel, across.taps, axis=1), down.taps, axis=0)
        # From (tap, offset, tap, offset, in, out) to (tap, tap, out, block of inputs).
        kernel = tf.transpose(kernel, [0, 2, 5, 1, 3, 4])
        self._kernel = tf.reshape(kernel, [*kernel.shape[:3], -1])

    @staticmethod
    def suits(layer: Any, inputs: tf.Tensor) -> bool:
        """Whether this beats oneDNN's kernel for `layer`."""
        plain = layer.groups == 1 and layer.dilation_rate == (1, 1)
        down, across = layer.strides
        narrow = inputs.shape[-1] < _VECTOR
        # A custom gradient straight after max-pooling costs the pooling its own fast kernel.
        if not tf.is_symbolic_tensor(inputs) or inputs.op.type == "MaxPool":
            return False
        return bool(plain and down == across and narrow and inputs.shape[1:].is_fully_defined())

    def __call__(self, upstream: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(upstream, self._padding) if np.any(self._padding) else upstream
        gradient = tf.nn.conv2d(padded, self._kernel, self._stride, "VALID")
        if self._block > 1:
            _, down, across, _ = gradient.shape
            row = self._block * self._channels
            gradient = tf.reshape(gradient, [-1, across, self._block, row])
            gradient = tf.transpose(gradient, [0, 2, 1, 3])
            shape = [-1, down * self._block, across * self._block, self._channels]
            gradient = tf.reshape(gradient, shape)
        if tuple(gradient.shape[1:3]) != self._size:
            gradient = gradient[:, : self._size[0], : self._size[1]]
        return gradient


def _axis(length: int, taps: int, stride: int, block: int, same: bool) -> _Axis:
    """Input i feeds output o through tap i + before - stride·o, where `before` is the padding."""
    outputs = -(-length // stride) if same else (length - taps) // stride + 1
    before = max((outputs - 1) * stride + taps - length, 0) // 2 if same else 0
    first, last = -((taps - 1 - before) // stride), (block - 1 + before) // stride
    table = np.arange(block) + before - stride * np.arange(first, last + 1)[:, None]
    table = np.where((table >= 0) & (table < taps), table, taps)
    blocks = -(-length // block)
    after = (blocks - 1) * (block // stride) + last + 1 - outputs
    return _Axis(table, (-first, max(after, 0)))
