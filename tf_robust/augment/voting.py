"""The classifier that randomised smoothing certifies (Cohen et al. 2019), as it is served."""

import dataclasses
import math

import tensorflow as tf

from tf_robust.ground.errors import InputError
from tf_robust.network import LogitsFn

_LARGEST_SIGMA = 4.0
AT_ONCE = 20
"""How many noisy copies of each image a `Vote` runs at a time."""


def check_sigma(sigma: float) -> None:
    if not (isinstance(sigma, int | float) and 0 < sigma <= _LARGEST_SIGMA):
        raise InputError(
            f"--sigma is the noise's standard deviation for pixels in [0, 1], above 0 and at most "
            f"{_LARGEST_SIGMA:g}, not {sigma!r}. The usual values are 0.25, 0.5 and 1."
        )


def decisive(first: tf.Tensor, second: tf.Tensor, alpha: float) -> tf.Tensor:
    """Whether `first` votes beat `second` in a two-sided binomial test at the level `alpha`."""
    chance = tf.math.betainc(tf.maximum(first, 1), second + 1, 0.5 + tf.zeros_like(first))
    return (first > second) & (2 * chance <= alpha)


def votes_in(logits: tf.Tensor, counted: tf.Tensor) -> tf.Tensor:
    """The votes for each class, from logits by image and copy. An answer of NaN is no vote."""
    counted &= ~tf.reduce_any(tf.math.is_nan(logits), 2)
    answers = tf.where(counted, tf.argmax(logits, 2, tf.int32), -1)
    return tf.reduce_sum(tf.one_hot(answers, logits.shape[2], dtype=tf.int32), 1)


@dataclasses.dataclass(frozen=True)
class Vote:
    """Answers with the class that most noisy copies of an image get, or abstains.

    With a probability of at least 1 - `alpha`, it either abstains or gives the answer of the
    smoothed classifier, for which the guarantee holds.
    """

    sigma: float
    draws: int = 200
    alpha: float = 0.001

    def __post_init__(self) -> None:
        check_sigma(self.sigma)
        least = math.ceil(math.log2(2 / self.alpha))
        if not (isinstance(self.draws, int) and self.draws >= least):
            raise InputError(
                f"With {self.draws} draws the vote would always abstain. Give at least "
                f"--draws={least}."
            )

    def __call__(self, logits_fn: LogitsFn, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each image's share of the votes for each class, and whether the vote abstains."""

        def votes(done: tf.Tensor) -> tf.Tensor:
            copies = tf.repeat(images, AT_ONCE, 0)
            # Without a seed the noise is new in each process, so an attacker cannot foresee it.
            noise = tf.raw_ops.RandomStandardNormal(shape=tf.shape(copies), dtype=tf.float32)
            logits = logits_fn(tf.ensure_shape(copies + self.sigma * noise, [None, *shape]))
            logits = tf.reshape(logits, [-1, AT_ONCE, logits.shape[1]])
            return votes_in(logits, (done + tf.range(AT_ONCE) < self.draws)[None])

        shape, starts = images.shape[1:], tf.range(0, self.draws, AT_ONCE)
        counts = tf.reduce_sum(tf.map_fn(votes, starts, parallel_iterations=1), 0)
        first, second = tf.unstack(tf.cast(tf.math.top_k(counts, 2).values, tf.float64), 2, axis=1)
        return tf.cast(counts, tf.float32) / self.draws, ~decisive(first, second, self.alpha)
