"""Three ways to get a model's gradient with respect to its images, for attacks to follow."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Protocol

import tensorflow as tf

from tf_robust.network import gradients_rules
from tf_robust.network.gradients_trace import Trace
from tf_robust.network.logits import LogitsFn

PullBack = Callable[[tf.Tensor], tf.Tensor]
"""From a weight for each logit to the gradient of their weighted sum."""


class Gradient(Hashable, Protocol):
    """Runs a model on flat `images` inside a `tf.function`, and returns logits and a `PullBack`.

    A `softness` above zero asks for a blurred gradient, which only `Repaired` can give.
    """

    name: ClassVar[str]

    def __call__(
        self, model: LogitsFn, images: tf.Tensor, softness: Any = 0.0
    ) -> tuple[tf.Tensor, PullBack]: ...


@dataclasses.dataclass(frozen=True)
class Own:
    """The gradient that the model itself declares."""

    name: ClassVar[str] = "own"

    def __call__(
        self, model: LogitsFn, images: tf.Tensor, softness: Any = 0.0
    ) -> tuple[tf.Tensor, PullBack]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(images)
            logits = model(images)
        return logits, lambda slope: tf.convert_to_tensor(tape.gradient(logits, images, slope))


@dataclasses.dataclass(frozen=True)
class Repaired:
    """The gradient of what the model computes, with whatever blocks or replaces it undone."""

    name: ClassVar[str] = "repaired"

    def __call__(
        self, model: LogitsFn, images: tf.Tensor, softness: Any = 0.0
    ) -> tuple[tf.Tensor, PullBack]:
        trace = Trace(model, images)
        return trace.logits, self.of(trace, softness)

    @staticmethod
    def of(trace: Trace, softness: Any) -> PullBack:
        rule = functools.partial(gradients_rules.repaired, softness)
        return functools.partial(trace.pull_back, rule=rule)


@dataclasses.dataclass(frozen=True)
class Estimated:
    """The change of the logits when each value of an image moves by `width` up and down.

    It takes two passes for each value. A stochastic model draws the same noise in all of them.
    """

    width: float
    name: ClassVar[str] = "estimated"

    def __call__(
        self, model: LogitsFn, images: tf.Tensor, softness: Any = 0.0
    ) -> tuple[tf.Tensor, PullBack]:
        trace, size = Trace(model, images), images.shape[1]
        high, low = tf.minimum(images + self.width, 1.0), tf.maximum(images - self.width, 0.0)

        def pull_back(slope: tf.Tensor) -> tf.Tensor:
            def change(index: tf.Tensor) -> tf.Tensor:
                chosen = tf.range(size) == index
                up, down = (trace.again(tf.where(chosen, end, images)) for end in (high, low))
                return tf.reduce_sum((up - down) * slope, 1)

            changes = tf.map_fn(
                change, tf.range(size), parallel_iterations=1, fn_output_signature=tf.float32
            )
            return tf.transpose(changes) / (high - low)

        return trace.logits, pull_back
