"""Stateless randomness: every draw is a function of the seed, so a resumed run repeats it."""

from typing import Any

import tensorflow as tf


class Rng:
    """Hands out independent seeds, derived from the integers it was made with.

    The count of draws is kept in Python, so a draw inside a graph loop repeats in every
    iteration. Make a new `Rng` from the loop's counter there.
    """

    def __init__(self, seed: Any, *keys: Any) -> None:
        """`seed` is an integer or another `Rng`'s seed. `keys` are integers or scalar tensors."""
        seed = tf.cast(seed, tf.int32)
        self._seed = tf.stack([seed, 0]) if seed.shape.rank == 0 else seed
        for key in keys or (0,):
            self._seed = tf.random.fold_in(self._seed, tf.cast(key, tf.int32), alg="philox")
        self._draws = 0

    def seed(self) -> tf.Tensor:
        """A fresh seed for TensorFlow's stateless samplers."""
        self._draws += 1
        return self._seed + [0, self._draws]

    def uniform(self, shape: Any, low: Any = 0.0, high: Any = 1.0) -> tf.Tensor:
        return low + (high - low) * tf.random.stateless_uniform(shape, self.seed())

    def normal(self, shape: Any) -> tf.Tensor:
        return tf.random.stateless_normal(shape, self.seed())

    def integers(self, shape: Any, count: Any) -> tf.Tensor:
        """Integers from 0 to `count` - 1."""
        return tf.random.stateless_uniform(shape, self.seed(), 0, count, tf.int32)

    def signs(self, shape: Any) -> tf.Tensor:
        return tf.where(self.uniform(shape) < 0.5, -1.0, 1.0)
