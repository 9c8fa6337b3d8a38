"""Runs a classifier on noisy copies of images: to count its answers, and to attack their vote."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_robust import losses
from tf_robust.augment.voting import decisive, votes_in
from tf_robust.evaluation.ledger import Ledger
from tf_robust.network import Classifier
from tf_robust.network.gradients import Gradient
from tf_robust.runtime import parallel
from tf_robust.threats import L2, finite

_ATTACK_DRAWS, _ATTACK_STEPS = 16, 15
_VERIFYING_DRAWS = 500
_VERIFYING, _ATTACKING = 1 << 20, 1 << 21
"""Keys of the noise, which are far from those of a certificate's looks."""


class Voter:
    """The smoothed form of `classifier`. Noise is added as it is, without clipping.

    An image's noise depends only on the seed, its `row` in the data and the `key` of the request,
    so that neither the batch size nor an interruption changes a result.
    """

    def __init__(self, classifier: Classifier, sigma: float, seed: int) -> None:
        self.classifier, self._sigma, self._seed = classifier, sigma, seed
        pixels = math.prod(classifier.image_shape[:2])
        self._at_once = 50 if pixels <= 1 << 12 else 10 if pixels <= 1 << 15 else 2
        self._count = parallel.Compiled(self._count_pieces)
        self._slopes: dict[Gradient, parallel.Compiled] = {}

    def votes(self, images: np.ndarray, rows: np.ndarray, key: int, draws: int) -> np.ndarray:
        """For each image and class, how many of `draws` noisy copies were given that class."""
        classes = self.classifier.class_count
        return self._summed(self._count, (images,), rows, key, draws, np.zeros(classes, np.int64))

    def attacked(
        self, images: np.ndarray, labels: np.ndarray, rows: np.ndarray, ball: L2, guide: Gradient
    ) -> np.ndarray:
        """PGD on the mean prediction (Salman et al. 2019), with fresh noise in each step."""
        if guide not in self._slopes:
            self._slopes[guide] = parallel.Compiled(lambda batch: self._slope(guide, *batch))
        points, heading = images, np.zeros_like(images)
        for step in range(_ATTACK_STEPS):
            batch, key = (points, labels.astype(np.int32)), _ATTACKING + step
            slope = self._summed(self._slopes[guide], batch, rows, key, _ATTACK_DRAWS, images[0])
            heading = 0.5 * heading + ball.direction(tf.constant(slope), points).numpy()
            stride = ball.epsilon * (1.05 - step / _ATTACK_STEPS) ** 2
            moved = points + stride * ball.direction(tf.constant(heading), points)
            points = ball.project(moved, tf.constant(images)).numpy()
        return points

    def _summed(
        self,
        function: parallel.Compiled,
        arrays: tuple[np.ndarray, ...],
        rows: np.ndarray,
        key: int,
        draws: int,
        like: np.ndarray,
    ) -> np.ndarray:
        """Each image's sum of `function` over the pieces that its draws are made in."""
        size = self._at_once if function is self._count else self._attack_piece
        pieces, at_once = -(-draws // size), max(self.classifier.batch_size // size, 1)
        total = np.zeros((len(rows), *like.shape), like.dtype)
        firsts = [np.random.SeedSequence((self._seed, row, key)).generate_state(2) for row in rows]
        for start in range(0, len(rows) * pieces, at_once):
            stop = min(start + at_once, len(rows) * pieces)
            image, piece = np.divmod(np.arange(start, stop), pieces)
            seeds = (np.array([firsts[i] for i in image]) + np.outer(piece, [0, 1])).astype(
                np.int32
            )
            wanted = np.minimum(draws - piece * size, size).astype(np.int32)
            np.add.at(total, image, function((seeds, wanted, *(a[image] for a in arrays))))
        return total

    @property
    def _attack_piece(self) -> int:
        return min(self._at_once, _ATTACK_DRAWS)

    def _noisy(self, images: tf.Tensor, seeds: tf.Tensor, copies: int) -> tf.Tensor:
        """`copies` flat noisy versions of each image in turn."""
        size = math.prod(self.classifier.image_shape)
        noise = tf.map_fn(
            lambda seed: tf.random.stateless_normal([copies, size], seed),
            seeds,
            fn_output_signature=tf.float32,
        )
        return tf.reshape(tf.reshape(images, [-1, 1, size]) + self._sigma * noise, [-1, size])

    def _logits(self, flat: tf.Tensor) -> tf.Tensor:
        return self.classifier.frozen()(tf.reshape(flat, [-1, *self.classifier.image_shape]))

    def _count_pieces(self, batch: tuple[tf.Tensor, ...]) -> tf.Tensor:
        seeds, wanted, images = batch
        logits = self._logits(self._noisy(images, seeds, self._at_once))
        logits = tf.reshape(logits, [-1, self._at_once, self.classifier.class_count])
        return votes_in(logits, tf.sequence_mask(wanted, self._at_once))

    def _slope(
        self, guide: Gradient, seeds: tf.Tensor, _: tf.Tensor, images: tf.Tensor, labels: tf.Tensor
    ) -> tf.Tensor:
        """The gradient of the summed chance of an error, in which doubtful copies count most."""
        copies = self._attack_piece
        logits, pull_back = guide(self._logits, self._noisy(images, seeds, copies))
        labels = tf.repeat(labels, copies)
        # Dividing by the logits' spread makes the weights independent of their scale.
        odds = losses.margin(logits, labels) / (tf.math.reduce_std(logits, 1) + 1e-20)
        rivals = tf.nn.softmax(losses.wrong_logits(logits, labels))
        weights = (rivals - tf.one_hot(labels, logits.shape[1])) / (1 + tf.square(odds))[:, None]
        slopes = tf.reshape(finite(pull_back(weights)), [-1, copies, *self.classifier.image_shape])
        return tf.reduce_sum(slopes, 1)


class VotingLedger(Ledger):
    """Verifies examples against the smoothed classifier, which can only be sampled.

    An example counts when fresh draws give another class significantly more votes than the label.

    Args:
        rows: The images' positions in the data.
    """

    def __init__(
        self,
        voter: Voter,
        balls: Sequence[L2],
        images: np.ndarray,
        labels: np.ndarray,
        rows: np.ndarray,
        alpha: float,
    ) -> None:
        super().__init__(voter.classifier, balls, images, labels, labels)
        self._voter, self._rows, self._alpha, self._asked = voter, rows, alpha, 0

    def answers(self, rows: np.ndarray, examples: np.ndarray) -> np.ndarray:
        self._asked += 1
        key, labels = _VERIFYING + self._asked, self.labels[rows]
        votes = self._voter.votes(examples, self._rows[rows], key, _VERIFYING_DRAWS)
        own = votes[np.arange(len(rows)), labels]
        # Any wrong class may be the one that leads by chance, so they share the risk.
        risk = self._alpha / (votes.shape[1] - 1)
        beaten = decisive(votes.max(1).astype(np.float64), own.astype(np.float64), risk)
        return np.asarray(np.where(beaten, votes.argmax(1), labels))
