"""Norm balls: how far an attacker may move an image whose pixels lie in [0, 1].

Every method works on float32 batches. Where it takes a `radius`, that is a scalar or one value
an image, and defaults to ε.
"""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from tf_robust.ground import rows
from tf_robust.ground.errors import InputError
from tf_robust.ground.rng import Rng
from tf_robust.threats.base import Threat


@dataclasses.dataclass(frozen=True)
class Ball(Threat):
    """A ball of radius `epsilon` around an image, cut by the pixel box."""

    epsilon: float

    symbol: ClassVar[str]
    order: ClassVar[float]

    def __post_init__(self) -> None:
        if not 0 < self.epsilon < math.inf:
            raise InputError(f"epsilon must be a positive number, not {self.epsilon}.")
        if self.order == math.inf:
            self.check_fits([1])

    def __str__(self) -> str:
        radius = f"{self.epsilon * 255:.0f}/255" if self.in_levels else f"{self.epsilon:g}"
        return f"{self.symbol} {radius}"

    @property
    def in_levels(self) -> bool:
        """Whether people write this radius in 255ths, as they do 8/255 and not 0.2."""
        levels = self.epsilon * 255
        return abs(levels - round(levels)) < 1e-6 and self.epsilon != round(self.epsilon, 3)

    def diameter(self, image_shape: Sequence[int]) -> float:
        """The distance between a black image and a white one."""
        return float(math.prod(image_shape) ** (1 / self.order))

    def check_fits(self, image_shape: Sequence[int]) -> None:
        """Refuses a radius that reaches every image, the sign of one given in 0-255 units."""
        if self.epsilon >= self.diameter(image_shape):
            raise InputError(
                f"An {self.symbol} radius of {self.epsilon:g} can turn any image into any other, "
                f"because pixels lie in [0, 1]. Did you mean {self.epsilon:g}/255?"
            )

    def measured(self, images: np.ndarray, proposals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moves = proposals.reshape(images.shape).astype(np.float64) - images
        lengths = np.linalg.norm(moves.reshape(len(images), -1), self.order, axis=1)
        return proposals.reshape(images.shape), lengths

    def rounding(self, image_shape: Sequence[int]) -> float:
        return 2.0**-23 * self.diameter(image_shape)

    def sample(self, images: tf.Tensor, rng: Rng, radius: Any = None) -> tf.Tensor:
        """Random points of the ball around `images`, clipped to the box."""
        noise = self._noise(tf.shape(images), rng) * self._radius(radius, images)
        return tf.clip_by_value(images + noise, 0.0, 1.0)

    def direction(self, gradient: tf.Tensor, images: tf.Tensor) -> tf.Tensor:
        """The step of length 1 that ascends `gradient`, however small. NaN counts as zero."""
        return self._direction(finite(gradient), images)

    @abc.abstractmethod
    def project(self, points: tf.Tensor, images: tf.Tensor, radius: Any = None) -> tf.Tensor:
        """The Euclidean projection of `points` onto ball ∩ box around `images`."""

    def reach(self, points: tf.Tensor, normal: tf.Tensor, gain: tf.Tensor) -> tf.Tensor:
        """The shortest move within the box that changes ⟨normal, points⟩ by `gain`.

        Where the box allows no such move, this is the one that comes closest.
        """
        gain = rows.spread(gain, points)
        scale = rows.largest(tf.abs(normal))
        heading = tf.math.divide_no_nan(normal, scale) * tf.sign(gain)
        needed = tf.math.divide_no_nan(tf.abs(gain), scale)
        return tf.sign(heading) * self._reach(tf.abs(heading), room(points, heading), needed)

    @abc.abstractmethod
    def length(self, moves: tf.Tensor) -> tf.Tensor:
        """Each move's norm, shaped to broadcast against the batch."""

    def _radius(self, radius: Any, images: tf.Tensor) -> tf.Tensor:
        return rows.spread(tf.cast(self.epsilon if radius is None else radius, tf.float32), images)

    def _anywhere_on(self, rays: tf.Tensor, rng: Rng) -> tf.Tensor:
        length = self.length(rays)
        return rays * tf.math.divide_no_nan(rng.uniform(tf.shape(length)), length)

    @abc.abstractmethod
    def _noise(self, shape: tf.Tensor, rng: Rng) -> tf.Tensor:
        """Random moves inside the unit ball."""

    @abc.abstractmethod
    def _direction(self, gradient: tf.Tensor, images: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def _reach(self, weights: tf.Tensor, room: tf.Tensor, needed: tf.Tensor) -> tf.Tensor:
        """The lengths of least norm, each at most `room`, whose weighted sum is `needed`."""


class Linf(Ball):
    """Every pixel may change by at most `epsilon`, such as 8/255."""

    norm, symbol, order = "linf", "ℓ∞", math.inf

    def length(self, moves: tf.Tensor) -> tf.Tensor:
        return rows.largest(tf.abs(moves))

    def project(self, points: tf.Tensor, images: tf.Tensor, radius: Any = None) -> tf.Tensor:
        radius = self._radius(radius, images)
        low, high = tf.maximum(images - radius, 0.0), tf.minimum(images + radius, 1.0)
        return tf.minimum(tf.maximum(points, low), high)

    def _noise(self, shape: tf.Tensor, rng: Rng) -> tf.Tensor:
        return rng.uniform(shape, -1.0, 1.0)

    def _direction(self, gradient: tf.Tensor, images: tf.Tensor) -> tf.Tensor:
        return tf.sign(gradient)

    def _reach(self, weights: tf.Tensor, room: tf.Tensor, needed: tf.Tensor) -> tf.Tensor:
        return tf.minimum(rows.fill(weights, weights * room, needed), room)


class L2(Ball):
    """The Euclidean length of the change is at most `epsilon`, such as 0.5."""

    norm, symbol, order = "l2", "ℓ2", 2

    def length(self, moves: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(rows.total(tf.square(moves)))

    def project(self, points: tf.Tensor, images: tf.Tensor, radius: Any = None) -> tf.Tensor:
        move = points - images
        budget = tf.square(self._radius(radius, images))
        level = rows.fill(tf.square(move), tf.square(room(images, move)), budget)
        return tf.clip_by_value(images + tf.sqrt(tf.minimum(level, 1.0)) * move, 0.0, 1.0)

    def _noise(self, shape: tf.Tensor, rng: Rng) -> tf.Tensor:
        return self._anywhere_on(rng.normal(shape), rng)

    def _direction(self, gradient: tf.Tensor, images: tf.Tensor) -> tf.Tensor:
        # Scaling first keeps the squares of a tiny gradient from underflowing.
        gradient = tf.math.divide_no_nan(gradient, rows.largest(tf.abs(gradient)))
        return tf.math.divide_no_nan(gradient, self.length(gradient))

    def _reach(self, weights: tf.Tensor, room: tf.Tensor, needed: tf.Tensor) -> tf.Tensor:
        return tf.minimum(rows.fill(tf.square(weights), weights * room, needed) * weights, room)


class L1(Ball):
    """The changes of all pixels sum to at most `epsilon`, such as 12."""

    norm, symbol, order = "l1", "ℓ1", 1

    def length(self, moves: tf.Tensor) -> tf.Tensor:
        return rows.total(tf.abs(moves))

    def project(self, points: tf.Tensor, images: tf.Tensor, radius: Any = None) -> tf.Tensor:
        move = points - images
        lengths, space = tf.abs(move), room(images, move)
        lengths = rows.bracket(
            lambda cut: tf.minimum(tf.maximum(lengths - cut, 0.0), space),
            self._radius(radius, images),
            rows.largest(lengths),
        )
        return tf.clip_by_value(images + tf.sign(move) * lengths, 0.0, 1.0)

    def sparse_direction(self, gradient: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """A step of length 1, shared among each image's `count` steepest pixels."""
        steepness = tf.abs(gradient)
        chosen = rows.bracket(
            lambda cut: tf.cast(steepness > cut, tf.float32),
            rows.spread(count, gradient),
            rows.largest(steepness),
        )
        return tf.sign(gradient) * tf.math.divide_no_nan(chosen, rows.total(chosen))

    def _noise(self, shape: tf.Tensor, rng: Rng) -> tf.Tensor:
        return self._anywhere_on(rng.signs(shape) * tf.math.log1p(-rng.uniform(shape)), rng)

    def _direction(self, gradient: tf.Tensor, images: tf.Tensor) -> tf.Tensor:
        # The single steepest pixel would hit the box at once, so the step is shared among as
        # many movable pixels as the budget can carry halfway.
        movable = tf.where(room(images, gradient) > 0, gradient, 0.0)
        return self.sparse_direction(movable, tf.constant(math.ceil(2 * self.epsilon), tf.float32))

    def _reach(self, weights: tf.Tensor, room: tf.Tensor, needed: tf.Tensor) -> tf.Tensor:
        gains = weights * room
        used = rows.bracket(
            lambda cut: tf.where(weights > cut, gains, 0.0), needed, rows.largest(weights)
        )
        return tf.math.divide_no_nan(used, weights)


def room(images: tf.Tensor, heading: tf.Tensor) -> tf.Tensor:
    """How far each pixel can go along the sign of `heading` before it leaves [0, 1]."""
    return tf.where(heading > 0, 1.0 - images, images)


def finite(gradient: tf.Tensor) -> tf.Tensor:
    """`gradient` with zeros for NaN, and large numbers for infinities."""
    return tf.where(tf.math.is_nan(gradient), 0.0, tf.clip_by_value(gradient, -1e30, 1e30))
