"""Contrastive losses over several views of each image. Similarity is cosine / temperature."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_robust.ground.errors import InputError


class Embedded(NamedTuple):
    """One view of a batch, as unit vectors.

    Attributes:
        own: This replica's rows, which act as anchors.
        everyone: The rows of all replicas, which act as positives and negatives.
        start: Where `own` begins in `everyone`.
    """

    own: tf.Tensor
    everyone: tf.Tensor
    start: tf.Tensor | int = 0


@dataclasses.dataclass(frozen=True)
class Contrastive:
    """RoCL's loss, in either of its two published forms. Each method returns one value an image.

    With ℓ(i, p) = -ln(exp s(i, p) / Σ_{k≠i} exp s(i, k)):

    - "code" is what the authors ran. Every view is an anchor and a negative, each positive has an
      ℓ of its own, and no gradient flows through the second vector of a similarity.
    - "paper" is the printed formula. The first view alone is an anchor, its positives share one
      logarithm, and adversarial views are not negatives.
    """

    temperature: float = 0.5
    formula: str = "code"

    def __post_init__(self) -> None:
        if self.formula not in ("code", "paper"):
            raise InputError(f"The formula must be 'code' or 'paper', not {self.formula!r}.")

    def main(self, first: Embedded, second: Embedded, adversarial: Embedded) -> tf.Tensor:
        if self.formula == "code":
            return 2 * self.symmetric([first, second, adversarial])
        return self.one_anchor(first, [second, adversarial], [first, second])

    def regulariser(self, first: Embedded, second: Embedded, adversarial: Embedded) -> tf.Tensor:
        """The term that λ weights, between the adversarial view and the second."""
        if self.formula == "code":
            return self.symmetric([adversarial, second])
        return self.one_anchor(adversarial, [second], [first, second])

    def symmetric(self, views: Sequence[Embedded], labels: Embedded | None = None) -> tf.Tensor:
        """SimCLR's loss: the mean ℓ over an image's views and their positives.

        With `labels`, every view of every image of the class is a positive (Khosla et al. 2020).
        """
        candidates = tf.concat([view.everyone for view in views], 0)
        if self.formula == "code":
            candidates = tf.stop_gradient(candidates)
        same_image = _same_image(views[0])
        related = same_image if labels is None else labels.own[:, None] == labels.everyone
        total = 0.0
        for index, view in enumerate(views):
            itself = tf.concat([same_image & (index == other) for other in range(len(views))], 1)
            positive = tf.cast(tf.tile(related, [1, len(views)]) & ~itself, tf.float32)
            similarity = tf.matmul(view.own, candidates, transpose_b=True) / self.temperature
            log_shares = tf.nn.log_softmax(tf.where(itself, -1e9, similarity))
            total -= tf.reduce_sum(positive * log_shares, 1) / tf.reduce_sum(positive, 1)
        return total / len(views)

    def one_anchor(
        self, anchor: Embedded, positives: Sequence[Embedded], others: Sequence[Embedded]
    ) -> tf.Tensor:
        """-ln(Σ positives / Σ all), where the negatives are the `others` of other images."""
        close = tf.stack([tf.reduce_sum(anchor.own * view.own, 1) for view in positives], 1)
        far = [
            tf.where(
                _same_image(view), -1e9, tf.matmul(anchor.own, view.everyone, transpose_b=True)
            )
            for view in others
        ]
        everything = tf.concat([close, *far], 1) / self.temperature
        return tf.reduce_logsumexp(everything, 1) - tf.reduce_logsumexp(close / self.temperature, 1)


def unit(embeddings: tf.Tensor) -> tf.Tensor:
    return tf.math.l2_normalize(embeddings, 1)


def _same_image(view: Embedded) -> tf.Tensor:
    own = tf.range(tf.shape(view.own)[0]) + view.start
    return own[:, None] == tf.range(tf.shape(view.everyone)[0])
