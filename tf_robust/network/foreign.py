"""Dresses a SavedModel or a Keras 2 model as a Keras 3 model, so that all take one path."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_robust.ground.errors import InputError
from tf_robust.network import logits


class Foreign(keras.Model):  # type: ignore[misc]
    """A TensorFlow function of images. It runs, has gradients and exports, but does not train.

    Args:
        variables: Those that `function` uses. They are shared, and not copied.
        input_shape: With the batch axis, or None if it is not known.
    """

    def __init__(
        self,
        function: Callable[[tf.Tensor], Any],
        variables: Iterable[tf.Variable],
        input_shape: Sequence[int | None] | None,
        name: str,
    ) -> None:
        super().__init__(name=name.replace("/", "_"), dtype="float32")
        self._function = function
        self.input_shape = tuple(input_shape) if input_shape else None
        self._held = [
            keras.Variable(
                variable,
                variable.shape,
                variable.dtype.name,
                trainable=False,
                name=variable.name.replace("/", ".").partition(":")[0],
            )
            for variable in variables
        ]
        self.built = True

    def call(self, inputs: tf.Tensor, training: bool = False) -> Any:
        return self._function(inputs)

    def first_features(self, inputs: tf.Tensor) -> tf.Tensor | None:
        """What the first weights are applied to, for these `inputs`. None if that is hidden."""

        def traced(images: tf.Tensor) -> tf.Tensor | None:
            self._function(images)
            return first_product_input(images)

        return tf.function(traced, autograph=False)(inputs)

    def as_trainable(self) -> keras.Model:
        """A copy made of Keras 3 layers."""
        raise InputError(
            "A SavedModel can be evaluated, used to predict and exported, but not trained. Give "
            "the .keras or .h5 file that it was exported from."
        )


def first_product_input(images: tf.Tensor) -> tf.Tensor | None:
    """In the graph of `images`, what the first convolution or matrix product makes use of them."""
    reached = [images]
    seen = {images.op}
    for tensor in reached:
        for operation in tensor.consumers():
            if operation.type in logits.PRODUCTS:
                return tensor
            if operation not in seen:
                seen.add(operation)
                reached += [output for output in operation.outputs if output.dtype.is_floating]
    return None
