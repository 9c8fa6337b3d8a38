"""Faster equivalents of Keras's common layers.

Each takes and returns float32, so custom layers never meet another type. A layer that finds its
input to be a cast from bfloat16 reads what was cast instead, and a BatchNorm or a layer scale
that finds its input to be a convolution redoes it with scaled weights. TensorFlow then prunes the
unused casts and convolutions from the graph.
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
from tf_robust.network import formulas
from tf_robust.network.backward import Backward
from tf_robust.network.winograd import Winograd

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
_LINEAR = (layers.Conv2D, layers.Dense, layers.DepthwiseConv2D, layers.EinsumDense)
_ACTIVATIONS = {
    keras.activations.gelu: formulas.gelu,
    keras.activations.linear: lambda x: x,
    keras.activations.relu: tf.nn.relu,
    keras.activations.silu: formulas.silu,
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
    if kind is layers.LayerNormalization:
        return layer.built and len(layer.axis) == 1 and not layer.rms_scaling
    return kind in _WEIGHTLESS or (layer.built and (kind in _LINEAR or _is_scale(layer)))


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
        if _is_scale(layer):
            return self._scaled(layer, inputs)
        if isinstance(layer, _LINEAR):
            return self._linear(layer, inputs)
        if isinstance(layer, layers.LayerNormalization):
            return _layer_norm(layer, call, inputs)
        if isinstance(layer, layers.BatchNormalization):
            return self._batch_norm(layer, call, inputs, options.get("training"))
        if isinstance(layer, layers.Normalization):
            return self._normalization(layer, call, inputs)
        narrow = tf.nest.map_structure(_before_cast, inputs)
        if len({tensor.dtype for tensor in tf.nest.flatten(narrow)}) > 1:
            narrow = inputs
        if isinstance(layer, layers.Activation):
            return _widen(_ACTIVATIONS[layer.activation](narrow))
        if isinstance(layer, layers.MaxPooling2D) and _is_from(narrow, "Relu"):
            # The two commute, and this way the ReLU and its gradient meet far fewer values.
            return _widen(tf.nn.relu(call(narrow.op.inputs[0])))
        return _widen(call(narrow))

    def _linear(self, layer: Any, inputs: tf.Tensor, norm: Any = None) -> tf.Tensor:
        dtype = self._dtype_of(layer)
        kernel, bias = self._once((layer, norm), lambda: _fold(layer, norm, dtype))
        narrow = tf.cast(_before_cast(inputs), dtype)
        dense, einsum = isinstance(layer, layers.Dense), isinstance(layer, layers.EinsumDense)
        if dense:
            # On more axes TensorFlow multiplies, and differentiates, one small matrix at a time.
            outputs = _biased(tf.matmul(_as_rows(narrow), kernel), bias)
        elif einsum:  # The projections of `MultiHeadAttention` are these.
            outputs = tf.einsum(layer.equation, narrow, kernel)
            outputs = outputs if bias is None else outputs + bias
        else:
            outputs = self._convolution((layer, norm), narrow, kernel, bias)
        known = _ACTIVATIONS.get(layer.activation)
        outputs = known(outputs) if known else outputs
        outputs = _widen(_shaped_like(outputs, narrow) if dense else outputs)
        foldable = layer.activation is keras.activations.linear and norm is None and not einsum
        if foldable and tf.is_symbolic_tensor(outputs):
            self._made_by[outputs.ref()] = functools.partial(self._linear, layer, inputs)
        return outputs if known else layer.activation(outputs)

    def _dtype_of(self, layer: Any) -> tf.DType:
        if isinstance(layer, layers.DepthwiseConv2D):
            # It does too little arithmetic for a CPU to gain from bfloat16.
            return self.dtype if runtime.current().compiles else tf.float32
        is_head = not isinstance(layer, layers.Conv2D) and layer.kernel.shape[-1] == self.width
        return tf.float32 if is_head else self.dtype

    def _convolution(
        self, key: tuple[Any, Any], inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None
    ) -> tf.Tensor:
        layer, size, by_hand = key[0], tuple(inputs.shape[1:3]), not runtime.current().compiles

        def affine(x: tf.Tensor) -> tf.Tensor:
            return _biased(_convolve(layer, x, kernel), bias)

        if isinstance(layer, layers.DepthwiseConv2D):
            if by_hand and formulas.suits_matrices(layer, inputs.shape):
                matrices = self._once((key, size), lambda: formulas.as_matrices(kernel, *size))
                return _biased(formulas.by_matrices(inputs, matrices), bias)
        elif by_hand and formulas.suits_patches(layer, inputs.shape):
            return _biased(formulas.by_patches(inputs, kernel), bias)
        elif by_hand and Winograd.suits(layer, inputs):
            tiled = self._once((key, size, Winograd), lambda: Winograd(layer, kernel, bias, inputs))
            return tiled(inputs)
        elif self.own_gradients and Backward.suits(layer, inputs):
            backward = self._once((key, size), lambda: Backward(layer, kernel, size))
            return tf.custom_gradient(lambda x: (affine(x), backward))(inputs)
        elif by_hand and formulas.suits_strips(layer, inputs.shape):
            return _biased(formulas.by_strips(layer, inputs, kernel), bias)
        return affine(inputs)

    def _scaled(self, norm: Any, inputs: tf.Tensor) -> tf.Tensor:
        """Applies a layer that `_affine` describes, within the one before it if that is linear."""
        if redo := self._made_by.get(inputs.ref()):
            return redo(norm)
        narrow = _before_cast(inputs)
        scale, shift = self._once(norm, lambda: _affine(norm))
        return _widen(narrow * tf.cast(scale, narrow.dtype) + tf.cast(shift, narrow.dtype))

    def _batch_norm(
        self, norm: Any, call: Callable[..., Any], inputs: tf.Tensor, training: bool | None
    ) -> tf.Tensor:
        if inputs.shape.rank != 4 and norm.axis != -1:
            return call(inputs, training=training)
        narrow = _before_cast(inputs)
        if not (norm.trainable and (training or self.statistics == "batch")):
            return self._scaled(norm, inputs)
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


def _biased(outputs: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
    return outputs if bias is None else tf.nn.bias_add(outputs, bias)


def _convolve(layer: Any, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    if inputs.shape[0] is not None or tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return _convolve_groups(layer, inputs, kernel)
    # A replica's share of a last batch can be empty, and oneDNN then returns the wrong shape.
    count = tf.shape(inputs)[0]
    padded = tf.pad(inputs, [(0, tf.maximum(1 - count, 0)), (0, 0), (0, 0), (0, 0)])
    return _convolve_groups(layer, tf.ensure_shape(padded, inputs.shape), kernel)[:count]


def _convolve_groups(layer: Any, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Keras sends grouped convolutions through XLA, which on a CPU is many times slower."""
    geometry = layer.strides, layer.padding, "channels_last", layer.dilation_rate
    if isinstance(layer, layers.DepthwiseConv2D):
        return keras.ops.depthwise_conv(inputs, kernel, *geometry)
    if layer.groups == 1 or runtime.current().compiles:
        return layer.convolution_op(inputs, kernel)
    if kernel.shape[2] == 1 and len(set(layer.strides)) == 1:
        kernel = tf.reshape(kernel, [*layer.kernel_size, layer.groups, -1])
        return keras.ops.depthwise_conv(inputs, kernel, *geometry)
    groups = zip(tf.split(inputs, layer.groups, 3), tf.split(kernel, layer.groups, 3), strict=True)
    return tf.concat([layer.convolution_op(*group) for group in groups], 3)


def _layer_norm(norm: Any, call: Callable[..., Any], inputs: tf.Tensor) -> tf.Tensor:
    """Stays in float32, and works on a matrix, over which broadcasts are fastest."""
    if norm.axis != [inputs.shape.rank - 1] or inputs.shape[-1] is None:
        return call(inputs)
    rows = formulas.standardized(_as_rows(tf.cast(inputs, tf.float32)), norm.epsilon)
    rows = rows * norm.gamma if norm.scale else rows
    return _shaped_like(tf.nn.bias_add(rows, norm.beta) if norm.center else rows, inputs)


def _as_rows(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.shape.rank == 2:
        return tensor
    return tf.reshape(tensor, [-1, keras.ops.shape(tensor)[-1]])


def _shaped_like(rows: tf.Tensor, source: tf.Tensor) -> tf.Tensor:
    """Undoes `_as_rows` of `source`, for `rows` of any width."""
    if source.shape.rank == 2:
        return rows
    return tf.reshape(rows, [*keras.ops.shape(source)[:-1], rows.shape[-1]])


def _is_scale(layer: Any) -> bool:
    """Whether `layer` is a depthwise convolution that only scales and shifts each channel."""
    return (
        type(layer) in (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
        and {*layer.kernel_size, *layer.strides, layer.depth_multiplier} == {1}
        and layer.activation is keras.activations.linear
    )


def _affine(norm: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """The scale and shift that a BatchNorm amounts to in inference, or a layer scale."""
    if _is_scale(norm):
        scale = tf.reshape(norm.kernel, [-1])
        return scale, tf.convert_to_tensor(norm.bias) if norm.use_bias else tf.zeros_like(scale)
    scale = tf.math.rsqrt(norm.moving_variance + norm.epsilon) * (norm.gamma if norm.scale else 1.0)
    return scale, (norm.beta if norm.center else 0.0) - norm.moving_mean * scale


def _fold(layer: Any, norm: Any, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor | None]:
    """A layer's kernel and bias in `dtype`, with the `_affine` layer after it folded in."""
    kernel = tf.convert_to_tensor(layer.kernel)
    bias = None if layer.bias is None else tf.convert_to_tensor(layer.bias)
    if norm is not None:
        scale, shift = _affine(norm)
        depthwise = isinstance(layer, layers.DepthwiseConv2D)
        kernel *= tf.reshape(scale, kernel.shape[2:]) if depthwise else scale
        bias = shift if bias is None else bias * scale + shift
    return tf.cast(kernel, dtype), None if bias is None else tf.cast(bias, dtype)


def _widen(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor


def _is_from(tensor: tf.Tensor, kind: str) -> bool:
    return bool(tf.is_symbolic_tensor(tensor) and tensor.op.type == kind)


def _before_cast(tensor: tf.Tensor) -> tf.Tensor:
    """The bfloat16 tensor that `tensor` was widened from, or else `tensor`."""
    if _is_from(tensor, "Cast"):
        source = tensor.op.inputs[0]
        if source.dtype == tf.bfloat16:
            return source
    return tensor
