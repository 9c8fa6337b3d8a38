"""Arithmetic on each example of a batch separately, and the solvers behind exact projections.

Reductions keep their dimensions, so that results broadcast against the batch.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

_BISECTIONS = 24
_NEWTON_STEPS = 100


def total(batch: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(batch, list(range(1, batch.shape.rank)), keepdims=True)


def largest(batch: tf.Tensor) -> tf.Tensor:
    return tf.reduce_max(batch, list(range(1, batch.shape.rank)), keepdims=True)


def spread(values: Any, batch: tf.Tensor) -> tf.Tensor:
    """Shapes a scalar, or one value an example, to broadcast against `batch`."""
    return tf.reshape(values, [-1] + [1] * (batch.shape.rank - 1))


def select(condition: tf.Tensor, chosen: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """`tf.where` with one condition an example."""
    if (
        condition.shape.rank == 1
        and chosen.shape.is_fully_defined()
        and chosen.shape == other.shape
    ):
        # This older kernel copies whole rows, ten times as fast as one that broadcasts.
        return tf.compat.v1.where(condition, chosen, other)
    return tf.where(spread(condition, chosen), chosen, other)


def fill(slopes: tf.Tensor, caps: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """The level t at which Σ min(t·slopes, caps) reaches `target`, or else fills every cap.

    The sum is concave and piecewise linear, so Newton's method climbs to the exact root from
    below in a few steps, and never overshoots.
    """

    def climb(level: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        rising = level * slopes < caps
        filled = total(tf.where(rising, 0.0, caps))
        root = tf.math.divide_no_nan(target - filled, total(tf.where(rising, slopes, 0.0)))
        root = tf.clip_by_value(root, level, 1e30)
        return root, tf.reduce_any(root > level * (1 + 1e-6))

    level, _ = tf.while_loop(
        lambda _, moved: moved,
        climb,
        (tf.zeros_like(total(slopes)), tf.constant(True)),
        maximum_iterations=_NEWTON_STEPS,
    )
    return level


def bracket(
    amounts: Callable[[tf.Tensor], tf.Tensor], target: tf.Tensor, high: tf.Tensor
) -> tf.Tensor:
    """Returns `amounts(t)` for the threshold t in [0, high] at which they sum to `target`.

    `amounts` must fall as t rises, to nothing at `high`. Bisection narrows t, and blending the
    two ends then meets the target exactly, across ties and jumps too. Where even `amounts(0)`
    falls short, that is returned.
    """

    def halve(low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        middle = (low + high) / 2
        over = total(amounts(middle)) > target
        return tf.where(over, middle, low), tf.where(over, high, middle)

    low, high = tf.while_loop(
        lambda *_: True, halve, (tf.zeros_like(high), high), maximum_iterations=_BISECTIONS
    )
    more, less = amounts(low), amounts(high)
    share = tf.math.divide_no_nan(target - total(less), total(more - less))
    return less + tf.clip_by_value(share, 0.0, 1.0) * (more - less)
