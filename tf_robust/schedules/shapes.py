"""Schedules map the share of training that is done, 0 to 1, to a factor.

They know nothing of epochs or steps, so a recipe keeps its shape when its length changes.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_robust.ground.errors import InputError

Schedule = Callable[[tf.Tensor], tf.Tensor]


def piecewise(points: Sequence[tuple[float, float]]) -> Schedule:
    """Straight lines through `points` of (progress, factor), and level beyond them."""
    segments = list(itertools.pairwise(points))
    if not points or any(end <= start for (start, _), (end, _) in segments):
        raise InputError(f"A schedule's points must rise in progress, unlike {points}.")

    def factor(progress: tf.Tensor) -> tf.Tensor:
        value = tf.constant(points[0][1], tf.float32)
        for (start, before), (end, after) in segments:
            value += (after - before) * tf.clip_by_value((progress - start) / (end - start), 0, 1)
        return value

    return factor


def triangle(peak: float = 0.05) -> Schedule:
    """Up from 0 to 1 at the progress `peak`, then down to 0."""
    return piecewise([(0, 0), (peak, 1), (1, 0)])


def cosine(warmup: float = 0.0, start: float = 0.0, end: float = 0.0) -> Schedule:
    """A line from `start` to 1 during the share `warmup`, then half a cosine down to `end`."""

    def factor(progress: tf.Tensor) -> tf.Tensor:
        angle = math.pi * tf.clip_by_value((progress - warmup) / (1 - warmup), 0, 1)
        rising = start + (1 - start) * progress / max(warmup, 1e-9)
        return tf.where(progress < warmup, rising, end + (1 - end) * (1 + tf.cos(angle)) / 2)

    return factor


def step_decay(milestones: Sequence[float] = (0.5, 0.75), factor: float = 0.1) -> Schedule:
    """Multiplies by `factor` at each of the `milestones`."""
    return lambda progress: (
        factor
        ** tf.reduce_sum(tf.cast(progress >= tf.constant(milestones, tf.float32), tf.float32))
    )


class LearningRate(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """`peak` times `schedule` over `total_steps`, as a Keras optimizer's `learning_rate`."""

    def __init__(self, peak: float, schedule: Schedule, total_steps: int) -> None:
        self.peak, self.schedule, self.total_steps = peak, schedule, total_steps

    def __call__(self, step: Any) -> tf.Tensor:
        return self.peak * self.schedule(tf.cast(step, tf.float32) / self.total_steps)

    def get_config(self) -> dict[str, Any]:
        return {"peak": self.peak, "total_steps": self.total_steps}
