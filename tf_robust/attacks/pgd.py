"""Projected gradient ascent on any loss, the attack that training runs."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_robust.ground.errors import InputError
from tf_robust.ground.rng import Rng
from tf_robust.runtime import parallel
from tf_robust.threats import Ball

LossFn = Callable[[tf.Tensor], tf.Tensor]
"""From a batch of images to one loss an image."""

_LONGEST_STEP = 1.25


class Attacked(NamedTuple):
    """Adversarial `images`, and the share of them whose gradient held NaN at some step."""

    images: tf.Tensor
    nan_share: tf.Tensor


@dataclasses.dataclass(frozen=True)
class PGD:
    """x ← Π(x + step · direction(∇loss)), from a random start (Madry et al. 2018).

    Attributes:
        threat: The set that Π projects onto.
        steps: The number of gradient steps.
        step_size: Each step's length. By default 2.5 ε / steps, and at most 1.25 ε.
        relative_step: The same as a multiple of ε, so that it follows a change of ε.
        noise: The radius of the random start, as a multiple of ε.
        project: Whether to stay in the ball. Pixels stay in [0, 1] regardless.
    """

    threat: Ball
    steps: int = 10
    step_size: float | None = None
    relative_step: float | None = None
    noise: float = 1.0
    project: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.threat, Ball):
            raise InputError(
                f"PGD needs a threat such as Linf(8 / 255), not {self.threat!r}. A Patch or a "
                "Spatial is given to a trainer as it is, or in a PatchPGD or a WorstOfK."
            )
        if self.steps < 1:
            raise InputError(f"PGD needs at least one step, not {self.steps}.")
        if self.step_size is not None and self.relative_step is not None:
            raise InputError("Give PGD either step_size or relative_step, and set the other None.")
        if not 0 < self._relative_step() <= 4:
            raise InputError(
                f"PGD's step is {self._relative_step():g} times the radius {self.threat}. It must "
                "be positive and in the same units: pixels lie in [0, 1]."
            )

    def __call__(
        self,
        loss_fn: LossFn,
        images: tf.Tensor,
        rng: Rng,
        *,
        scale: Any = 1.0,
        steps: Any = None,
    ) -> Attacked:
        """Climbs `loss_fn` from float `images` in [0, 1].

        A schedule may `scale` the radius and the step, and ask for fewer `steps`, which then
        lengthen to cover the same distance.
        """
        images = tf.cast(images, tf.float32)
        radius = self.threat.epsilon * scale
        step = self._relative_step()
        if steps is not None:
            stretched = step * self.steps / tf.cast(steps, tf.float32)
            step = tf.minimum(stretched, max(step, _LONGEST_STEP))

        def ascend(points: tf.Tensor, nan: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(points)
                loss = loss_fn(points)
            gradient = input_gradient(tape, loss, points)
            points += step * radius * self.threat.direction(gradient, points)
            nan |= tf.math.is_nan(tf.reduce_sum(gradient, list(range(1, images.shape.rank))))
            if self.project:
                points = self.threat.project(points, images, radius)
            else:
                points = tf.clip_by_value(points, 0.0, 1.0)
            return tf.ensure_shape(points, images.shape), tf.ensure_shape(nan, images.shape[:1])

        start = self.threat.sample(images, rng, radius * self.noise) if self.noise else images
        points, nan = tf.while_loop(
            lambda *_: True,
            parallel.loop_body(ascend),
            (tf.ensure_shape(start, images.shape), tf.zeros(tf.shape(images)[:1], tf.bool)),
            maximum_iterations=self.steps if steps is None else steps,
        )
        nan = tf.cast(nan, tf.float32)
        share = tf.math.divide_no_nan(tf.reduce_sum(nan), tf.cast(tf.size(nan), tf.float32))
        return Attacked(tf.stop_gradient(points), share)

    def _relative_step(self) -> float:
        if self.step_size is not None:
            return self.step_size / self.threat.epsilon
        if self.relative_step is not None:
            return self.relative_step
        return min(2.5 / self.steps, _LONGEST_STEP)


def FGSM(threat: Ball, *, random_start: bool = False) -> PGD:  # noqa: N802
    """One step of ε (Goodfellow et al. 2015), or of 1.25 ε from noise (Wong et al. 2020)."""
    if random_start:
        return PGD(threat, steps=1, relative_step=1.25)
    return PGD(threat, steps=1, relative_step=1.0, noise=0.0)


def NFGSM(threat: Ball) -> PGD:  # noqa: N802
    """Noise of 2 ε and one unprojected step of ε (de Jorge et al. 2022). For training only."""
    return PGD(threat, steps=1, relative_step=1.0, noise=2.0, project=False)


def pgd20(threat: Ball) -> PGD:
    """The attack that this project calls PGD-20: 20 steps of ε/10 from one random start."""
    return PGD(threat, steps=20, relative_step=0.1)


def input_gradient(tape: tf.GradientTape, loss: tf.Tensor, images: tf.Tensor) -> tf.Tensor:
    """The gradient of the summed `loss`. PGD cannot run on a model without one."""
    gradient = tape.gradient(loss, images)
    if gradient is None:
        raise InputError(
            "The model has no gradient with respect to its input, so PGD cannot attack it. "
            "Remove the rounding, integer cast or stop_gradient between pixels and logits."
        )
    return tf.convert_to_tensor(gradient)
