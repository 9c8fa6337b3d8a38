"""SGD with coupled weight decay, and LARS on top of it."""

from typing import Any

import keras
import tensorflow as tf


class SGD(keras.optimizers.Optimizer):  # type: ignore[misc]
    """SGD as the papers' PyTorch code runs it.

    g ← g + weight_decay·w,  v ← momentum·v + g,  w ← w - rate·v

    Keras's SGD applies decay apart from the momentum, and keeps the rate inside v. With it, a
    published decay is ten times too weak and a drop in the rate takes effect late.
    """

    def __init__(
        self,
        learning_rate: Any = 0.1,
        momentum: float = 0.9,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **options)
        self.momentum, self.nesterov, self.coupled_decay = momentum, nesterov, weight_decay

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self._velocities = self.add_optimizer_variables(variables, "velocity")

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: Any) -> None:
        velocity = self._velocities[self._get_variable_index(variable)]
        gradient = self._decayed(tf.convert_to_tensor(gradient), tf.convert_to_tensor(variable))
        moving = self.momentum * velocity + gradient
        self.assign(velocity, moving)
        step = gradient + self.momentum * moving if self.nesterov else moving
        self.assign_sub(variable, tf.cast(learning_rate, step.dtype) * step)

    def _decayed(self, gradient: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        return gradient + self.coupled_decay * weights if self.coupled_decay else gradient

    def get_config(self) -> dict[str, Any]:
        own = {"momentum": self.momentum, "nesterov": self.nesterov}
        return {**super().get_config(), **own, "weight_decay": self.coupled_decay}


class LARS(SGD):
    """Layer-wise adaptive rates (You et al. 2017), on every tensor as in RoCL's code.

    g ← (g + weight_decay·w) · trust·‖w‖ / (‖g‖ + weight_decay·‖w‖), and then as `SGD`.
    """

    def __init__(
        self,
        learning_rate: Any = 1.5,
        momentum: float = 0.9,
        weight_decay: float = 1e-6,
        trust: float = 1e-3,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, momentum, weight_decay=weight_decay, **options)
        self.trust = trust

    def _decayed(self, gradient: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        size, slope = tf.norm(weights), tf.norm(gradient)
        ratio = self.trust * size / (slope + self.coupled_decay * size + 1e-8)
        return super()._decayed(gradient, weights) * tf.where((size > 0) & (slope > 0), ratio, 1.0)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "trust": self.trust}
