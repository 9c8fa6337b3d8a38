"""One pass of a model as a flat list of TensorFlow operations, which can be walked both ways.

Working on the graph, and not on Keras's layers, treats custom layers and SavedModels alike.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.control_flow_util_v2 import get_func_graph

from tf_robust.network.logits import LogitsFn

Rule = Callable[[tf.Operation, list[tf.Tensor | None]], Sequence[Any]]
"""From an operation and the gradients of its outputs to the gradients of its inputs."""

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_READ_ONLY_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_CUSTOM_GRADIENT = "_gradient_op_type"


class Trace:
    """`model` applied to `images`, inside a `tf.function`.

    Attributes:
        output: What the model returned.
        logits: The same values, computed without any call of a nested function.
    """

    def __init__(self, model: LogitsFn, images: tf.Tensor) -> None:
        self._images = tf.identity(images)
        self.logits = self.output = model(self._images)
        self._operations = self._between()
        if any(operation.type in _CALLS for operation in self._operations):
            self.logits = self.again(self._images)
            self._operations = self._between()

    def again(self, images: tf.Tensor) -> tf.Tensor:
        """The logits of other `images` of the same shape, with the noise that this pass drew."""
        copies = _copy(self._operations, {self._images.ref(): images})
        return copies.get(self.logits.ref(), self.logits)

    def pull_back(self, slope: tf.Tensor, rule: Rule) -> tf.Tensor:
        """The gradient of Σ slope · logits, when `rule` differentiates each operation."""
        gradients = {self.logits.ref(): slope}
        for operation in reversed(self._operations):
            upstream = [gradients.pop(output.ref(), None) for output in operation.outputs]
            if all(gradient is None for gradient in upstream):
                continue
            for tensor, part in zip(operation.inputs, rule(operation, upstream), strict=False):
                if part is not None:
                    part, key = tf.convert_to_tensor(part), tensor.ref()
                    gradients[key] = tf.add_n([gradients[key], part]) if key in gradients else part
        gradient = gradients.get(self._images.ref(), tf.zeros_like(self._images))
        return tf.ensure_shape(gradient, self._images.shape)

    def _between(self) -> list[tf.Operation]:
        """The operations that carry the images' values to the logits, in order."""
        reached, operations = {self._images.op}, []
        for operation in _needed_for([self.logits], stop=self._images.op):
            fed = any(tensor.op in reached for tensor in operation.inputs)
            if fed and operation.type not in _READ_ONLY_SHAPES:
                reached.add(operation)
                operations.append(operation)
        return operations


def _needed_for(outputs: Sequence[tf.Tensor], stop: Any = None) -> list[tf.Operation]:
    """The operations that `outputs` are computed from, in order, back to but without `stop`."""
    needed = {output.op for output in outputs}
    operations = outputs[0].graph.get_operations()
    needed.discard(stop)
    for operation in reversed(operations):
        if operation in needed:
            needed.update(tensor.op for tensor in operation.inputs if tensor.op is not stop)
    return [operation for operation in operations if operation in needed]


def _copy(operations: Iterable[tf.Operation], copies: dict[Any, tf.Tensor]) -> dict[Any, tf.Tensor]:
    """Repeats `operations` in the current graph, with function calls replaced by their bodies.

    `copies` maps each tensor to the one that stands in for it. It is extended and returned.
    """
    graph = tf.compat.v1.get_default_graph()
    for operation in operations:
        if operation.outputs[0].ref() in copies:
            continue
        inputs = [copies.get(tensor.ref(), tensor) for tensor in operation.inputs]
        if operation.type in _CALLS:
            shapes = [tensor.shape for tensor in inputs]
            body = get_func_graph(operation, shapes, operation.get_attr("f").name)
            given = {own.ref(): tensor for own, tensor in zip(body.inputs, inputs, strict=True)}
            inner = _copy(_needed_for(body.outputs), given)
            outputs = [inner[output.ref()] for output in body.outputs]
        else:
            # A custom gradient would refer to the original's tensors.
            attrs = {k: v for k, v in operation.node_def.attr.items() if k != _CUSTOM_GRADIENT}
            types = [output.dtype for output in operation.outputs]
            outputs = graph.create_op(operation.type, inputs, types, attrs=attrs).outputs
        for original, output in zip(operation.outputs, outputs, strict=True):
            output.set_shape(original.shape)
            copies[original.ref()] = output
    return copies
