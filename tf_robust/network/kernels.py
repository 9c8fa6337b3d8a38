"""Faster equivalents of Keras's common layers.

Each takes and returns float32, so custom layers never meet another type. A layer that finds its
input to be a cast from bfloat16 reads what was cast instead, and a BatchNorm that finds its input
to be a convolution redoes it with scaled weights. TensorFlow then prunes the unused casts and
convolutions from the graph.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import keras
import tensorflow as tf
from keras import layers

from tf_robust import runtime
from tf_robust.network.backward import Backward

Statistics = Literal["moving", "batch", "update"]
"""What BatchNorm normalises by: its moving averages, or the batch, with or without an update."""

_WEIGHTLESS = (
    layers.Add,
    layers.AveragePooling2D,
    layers.Concatenate,
    layers.Cropping2D,
    layers.Flatten,
    layers.LeakyReLU,
    layers.MaxPooling2D,
    layers.Multiply,
    layers.Permute,
    layers.ReLU,
    layers.Reshape,
    layers.ZeroPadding2D,
)
_ACTIVATIONS = {
    keras.activations.linear: lambda x: x,
    keras.activations.relu: tf.nn.relu,
    keras.activations.silu: tf.nn.silu,
}


def is_supported(layer: keras.Layer) -> bool:
    """Whether `Kernels` can stand in for `layer`. Subclasses may compute anything, so never."""
    kind = type(layer)
    if layer.variable_dtype != "float32" or layer.quantization_mode:
        return False
    if getattr(layer, "data_format", "channels_last") != "channels_last":
        return False
    if kind is layers.BatchNormalization:
        return layer.built and layer.axis in (-1, 3) and not getattr(layer, "renorm", False)
    if kind is layers.Normalization:
        return layer.built and tuple(layer.axis) in ((-1,), (3,)) and not layer.invert
    if kind is layers.Activation:
        return layer.activation in _ACTIVATIONS
    return kind in _WEIGHTLESS or (kind in (layers.Conv2D, layers.Dense) and layer.built)


@dataclasses.dataclass
class Kernels:
    """A `passes.Handler` for the layers that `is_supported` accepts.

    Attributes:
        dtype: The type of convolutions and matrix products.
        statistics: What BatchNorm normalises by.
        width: The model's number of outputs. A dense layer that wide stays in float32.
        outside: Enters the scope in which weights are cast and folded, once for all passes.
        own_gradients: Give convolutions the `Backward` gradient, which treats weights as fixed.
    """

    dtype: tf.DType
    statistics: Statistics
    width: int
    outside: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    own_gradients: bool = False

    _weights: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False)
    _made_by: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False)

    def __call__(
        self, layer: keras.Layer, call: Callable[..., Any], inputs: Any, **options: Any
    ) -> tf.Tensor:
        # Only `_batch_norm` can normalise by the batch without an update, fast path or not.
        needed = self.statistics == "batch" and isinstance(layer, layers.BatchNormalization)
        unusual = any(value is not None for name, value in options.items() if name != "training")
        if unusual or not (needed or runtime.current().fast_path):
            return call(inputs, **options)
        if isinstance(layer, layers.Conv2D | layers.Dense):
            return self._linear(layer, inputs)
        if isinstance(layer, layers.BatchNormalization):
            return self._batch_norm(layer, call, inputs, options.get("training"))
        if isinstance(layer, layers.Normalization):
            return self._normalization(layer, call, inputs)
        narrow = tf.nest.map_structure(_before_cast, inputs)
        if len({tensor.dtype for tensor in tf.nest.flatten(narrow)}) > 1:
            narrow = inputs
        if isinstance(layer, layers.Activation):
            return _widen(_ACTIVATIONS[layer.activation](narrow))
        return _widen(call(narrow))

    def _linear(self, layer: Any, inputs: tf.Tensor, norm: Any = None) -> tf.Tensor:
        dense = isinstance(layer, layers.Dense)
        dtype = tf.float32 if dense and layer.units == self.width else self.dtype
        kernel, bias = self._once((layer, norm), lambda: _fold(layer, norm, dtype))
        narrow = tf.cast(_before_cast(inputs), dtype)

        def affine(x: tf.Tensor) -> tf.Tensor:
            y = keras.ops.matmul(x, kernel) if dense else _convolve(layer, x, kernel)
            return y if bias is None else tf.nn.bias_add(y, bias)

        if self.own_gradients and not dense and Backward.suits(layer, narrow):
            size = tuple(narrow.shape[1:3])
            backward = self._once((layer, norm, size), lambda: Backward(layer, kernel, size))
            outputs = tf.custom_gradient(lambda x: (affine(x), backward))(narrow)
        else:
            outputs = affine(narrow)
        if layer.activation not in _ACTIVATIONS:
            return layer.activation(_widen(outputs))
        outputs = _widen(_ACTIVATIONS[layer.activation](outputs))
        foldable = layer.activation is keras.activations.linear and norm is None
        if foldable and tf.is_symbolic_tensor(outputs):
            self._made_by[outputs.ref()] = functools.partial(self._linear, layer, inputs)
        return outputs

    def _batch_norm(
        self, norm: Any, call: Callable[..., Any], inputs: tf.Tensor, training: bool | None
    ) -> tf.Tensor:
        if inputs.shape.rank != 4 and norm.axis != -1:
            return call(inputs, training=training)
        narrow = _before_cast(inputs)
        if not (norm.trainable and (training or self.statistics == "batch")):
            if redo := self._made_by.get(inputs.ref()):
                return redo(norm)
            scale, shift = self._once(norm, lambda: _affine(norm))
            return _widen(narrow * tf.cast(scale, narrow.dtype) + tf.cast(shift, narrow.dtype))
        if self.statistics == "update" and (
            norm.synchronized and tf.distribute.get_strategy().num_replicas_in_sync > 1
        ):
            return call(inputs, training=True)

        channels = inputs.shape[-1]
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            narrow if inputs.shape.rank == 4 else tf.reshape(narrow, [-1, 1, 1, channels]),
            tf.convert_to_tensor(norm.gamma) if norm.scale else tf.ones(channels),
            tf.convert_to_tensor(norm.beta) if norm.center else tf.zeros(channels),
            epsilon=norm.epsilon,
        )
        if self.statistics == "update":
            # The fused kernel returns the unbiased variance, and Keras tracks the biased one.
            count = tf.cast(tf.size(inputs) // channels, tf.float32)
            variance *= (count - 1) / count
            for moving, value in ((norm.moving_mean, mean), (norm.moving_variance, variance)):
                # A replica can get an empty share of the last batch.
                value = tf.where(count > 0, value, moving)
                moving.assign(norm.momentum * moving + (1 - norm.momentum) * value)
        return _widen(outputs if inputs.shape.rank == 4 else tf.reshape(outputs, tf.shape(inputs)))

    def _normalization(self, layer: Any, call: Callable[..., Any], inputs: tf.Tensor) -> tf.Tensor:
        """Works on flat images, because broadcasting over three channels is slow on a CPU."""
        shape = inputs.shape[1:]
        if not shape.is_fully_defined():
            return call(inputs)

        def affine() -> tuple[tf.Tensor, tf.Tensor]:
            deviation = tf.maximum(tf.sqrt(layer.variance), keras.backend.epsilon())
            mean, scale = (
                tf.reshape(tf.broadcast_to(v, [1, *shape]), [-1])
                for v in (layer.mean, 1 / deviation)
            )
            return scale, -mean * scale

        scale, shift = self._once((layer, tuple(shape)), affine)
        flat = tf.reshape(inputs, [-1, shape.num_elements()])
        return tf.reshape(tf.nn.bias_add(flat * scale, shift), [-1, *shape])

    def _once(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._weights:
            with self.outside():
                self._weights[key] = compute()
        return self._weights[key]


def _convolve(layer: Any, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    if inputs.shape[0] is not None or tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return _convolve_groups(layer, inputs, kernel)
    # A replica's share of a last batch can be empty, and oneDNN then returns the wrong shape.
    count = tf.shape(inputs)[0]
    padded = tf.pad(inputs, [(0, tf.maximum(1 - count, 0)), (0, 0), (0, 0), (0, 0)])
    return _convolve_groups(layer, tf.ensure_shape(padded, inputs.shape), kernel)[:count]


def _convolve_groups(layer: Any, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Keras sends grouped convolutions through XLA, which on a CPU is many times slower."""
    if layer.groups == 1 or runtime.current().compiles:
        return layer.convolution_op(inputs, kernel)
    if kernel.shape[2] == 1 and len(set(layer.strides)) == 1:
        kernel = tf.reshape(kernel, [*layer.kernel_size, layer.groups, -1])
        geometry = layer.strides, layer.padding, "channels_last", layer.dilation_rate
        return keras.ops.depthwise_conv(inputs, kernel, *geometry)
    groups = zip(tf.split(inputs, layer.groups, 3), tf.split(kernel, layer.groups, 3), strict=True)
    return tf.concat([layer.convolution_op(*group) for group in groups], 3)


def _affine(norm: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """The scale and shift that a BatchNorm amounts to in inference."""
    scale = tf.math.rsqrt(norm.moving_variance + norm.epsilon) * (norm.gamma if norm.scale else 1.0)
    return scale, (norm.beta if norm.center else 0.0) - norm.moving_mean * scale


def _fold(layer: Any, norm: Any, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor | None]:
    """A layer's kernel and bias in `dtype`, with the BatchNorm that follows it folded in."""
    kernel = tf.convert_to_tensor(layer.kernel)
    bias = tf.convert_to_tensor(layer.bias) if layer.use_bias else None
    if norm is not None:
        scale, shift = _affine(norm)
        kernel, bias = kernel * scale, shift if bias is None else bias * scale + shift
    return tf.cast(kernel, dtype), None if bias is None else tf.cast(bias, dtype)


def _widen(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor


def _before_cast(tensor: tf.Tensor) -> tf.Tensor:
    """The bfloat16 tensor that `tensor` was widened from, or else `tensor`."""
    if tf.is_symbolic_tensor(tensor) and tensor.op.type == "Cast":
        source = tensor.op.inputs[0]
        if source.dtype == tf.bfloat16:
            return source
    return tensor
