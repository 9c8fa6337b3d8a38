"""How the repaired backward pass differentiates each kind of operation.

Operations that hide a model's slope, such as rounding and `stop_gradient`, pass the gradient
straight through (Athalye et al. 2018). Kinks and plateaus are blurred by a `softness`, so that an
attack feels the units that it could switch on as well as those that are on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.ops import get_gradient_function

_STRAIGHT_THROUGH = (
    *("StopGradient", "PreventGradient", "Round", "Rint", "Floor", "Ceil", "Cast"),
    *("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars"),
)
_COMPARISONS = {"Greater": 1.0, "GreaterEqual": 1.0, "Less": -1.0, "LessEqual": -1.0}
_PYTHON = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_RECTIFIERS = ("Relu", "Relu6", "LeakyRelu")
_SATURATING = {"Sigmoid": tf.sigmoid, "Tanh": tf.tanh, "Softmax": tf.nn.softmax}
_SINGULAR = ("Sqrt", "Rsqrt", "Pow", "Log", "Exp", "RealDiv")
"""One infinite or undefined slope of these would spread to the whole gradient."""
_LEAST_SOFTNESS_OF_A_STEP = 0.1


def repaired(softness: Any, operation: tf.Operation, upstream: list[Any]) -> Sequence[Any]:
    """A `Rule`, once `softness` is given. At 0, smooth parts get their exact gradient."""
    kind, gradient, source = operation.type, upstream[0], operation.inputs[0]
    if kind in _STRAIGHT_THROUGH:
        return [tf.cast(gradient, _gradient_type(source))]
    if kind == "IdentityN" and not _is_convolution(source.op):
        return upstream  # A custom gradient appears in a graph as this, and is passed over.
    if kind in _PYTHON:
        return [_if_same_size(gradient, tensor) for tensor in operation.inputs]
    if kind == "Sign" or kind in _COMPARISONS:
        return _of_step(operation, gradient, softness)
    if kind in _RECTIFIERS:
        return [gradient * _soft_slope(operation, softness)]
    if kind in _SATURATING:
        return [_unsaturated(_SATURATING[kind], source, gradient, softness)]
    parts = _registered(operation, upstream)
    if kind in _SINGULAR:
        return [tf.where(tf.math.is_finite(part), part, tf.zeros_like(part)) for part in parts]
    return parts


def _soft_slope(operation: tf.Operation, softness: Any) -> tf.Tensor:
    """A rectifier's slope, with each of its kinks rounded as a softplus's is."""
    inputs = operation.inputs[0]
    sharpness = _sharpness(inputs, softness)
    slope = tf.sigmoid(inputs * sharpness)
    if operation.type == "Relu6":
        return slope - tf.sigmoid((inputs - 6) * sharpness)
    if operation.type == "LeakyRelu":
        return slope + (1 - slope) * operation.get_attr("alpha")
    return slope


def _unsaturated(
    function: Callable[[tf.Tensor], tf.Tensor],
    inputs: tf.Tensor,
    gradient: tf.Tensor,
    softness: Any,
) -> tf.Tensor:
    """The gradient of `function`, on inputs that are scaled down if they are large."""
    scale = tf.minimum(_sharpness(inputs, softness), 1)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = function(inputs * tf.stop_gradient(scale))
    return tape.gradient(outputs, inputs, gradient)


def _sharpness(values: tf.Tensor, softness: Any) -> tf.Tensor:
    """One over `softness` times the size of each image's `values`."""
    axes = tf.range(1, tf.rank(values))
    size = tf.sqrt(tf.reduce_mean(tf.square(values), axes, keepdims=True))
    return 1 / (tf.cast(softness, values.dtype) * size + 1e-12)


def _of_step(operation: tf.Operation, gradient: tf.Tensor, softness: Any) -> Sequence[Any]:
    """Differentiates a sign or a comparison as if it were a sigmoid."""
    inputs = [tf.cast(tensor, tf.float32) for tensor in operation.inputs]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        gap = inputs[0] if len(inputs) == 1 else inputs[0] - inputs[1]
        softness = tf.maximum(softness, _LEAST_SOFTNESS_OF_A_STEP)
        step = tf.sigmoid(gap * tf.stop_gradient(_sharpness(gap, softness)))
        step *= _COMPARISONS.get(operation.type, 2.0)
    parts = tape.gradient(step, inputs, tf.cast(gradient, tf.float32))
    return [tf.cast(p, _gradient_type(t)) for p, t in zip(parts, operation.inputs, strict=True)]


def _if_same_size(gradient: tf.Tensor | None, source: tf.Tensor) -> tf.Tensor | None:
    """Treats Python code that keeps the size of its input, such as a filter, as the identity."""
    if gradient is None:
        return None
    flat, size = tf.reshape(tf.cast(gradient, _gradient_type(source)), [-1]), tf.size(source)
    flat = tf.cond(tf.size(flat) == size, lambda: flat, lambda: tf.zeros([size], flat.dtype))
    return tf.ensure_shape(tf.reshape(flat, tf.shape(source)), source.shape)


def _registered(operation: tf.Operation, upstream: list[Any]) -> Sequence[Any]:
    """TensorFlow's own gradient, or none if it has none."""
    try:
        function = get_gradient_function(operation)
        if function is None or not any(_is_differentiable(t) for t in operation.inputs):
            return []
        filled = [
            tf.zeros_like(output) if given is None and output.dtype.is_floating else given
            for given, output in zip(upstream, operation.outputs, strict=True)
        ]
        return list(tf.nest.flatten(function(operation, *filled)))
    except LookupError:
        return []


def _is_differentiable(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex or tensor.dtype == tf.variant)


def _is_convolution(operation: tf.Operation) -> bool:
    """Whether this is a convolution, whose custom gradient is this package's faster exact one."""
    if operation.type == "BiasAdd":
        operation = operation.inputs[0].op
    return bool(operation.type == "Conv2D")


def _gradient_type(tensor: tf.Tensor) -> tf.DType:
    return tensor.dtype if _is_differentiable(tensor) else tf.float32
