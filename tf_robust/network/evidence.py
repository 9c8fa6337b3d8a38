"""Scores ways of calling a model on labelled images, and says which differences are beyond luck."""

import dataclasses
import functools

import numpy as np
import scipy.optimize
import scipy.special

_SMOOTHING = 0.01
_NEAR_CHANCE = 0.2
"""A model is at chance if it is surely less than this far above it, and not surely above it."""
_FEWEST_FOR_CHANCE = 100


@dataclasses.dataclass(frozen=True, eq=False)
class Attempt:
    """One scaling of the pixels and one order of the classes, tried on some images.

    Attributes:
        classes: The names of the outputs in this order, or None if labels are their numbers.
        labels: Each image's class, as the number of an output in this order.
    """

    pixels: str
    classes: tuple[str, ...] | None
    logits: np.ndarray
    labels: np.ndarray

    @functools.cached_property
    def answers(self) -> np.ndarray:
        return np.asarray(self.logits.argmax(1))

    @functools.cached_property
    def hits(self) -> np.ndarray:
        return np.asarray((self.answers == self.labels) & ~np.isnan(self.logits).any(1))

    @property
    def accuracy(self) -> float:
        return float(self.hits.mean())

    @property
    def chance(self) -> float:
        """The accuracy of the same answers dealt out at random. A constant answer gets no more."""
        shares = np.bincount(self.answers, minlength=self.logits.shape[1]) / len(self.labels)
        return float(shares[self.labels].mean())

    @property
    def loss(self) -> float:
        """Cross-entropy with smoothed labels, which counts against far too large logits."""
        logs = scipy.special.log_softmax(self.logits.astype(np.float64), 1)
        own = logs[np.arange(len(logs)), self.labels]
        return float(np.nan_to_num(-own.mean() - _SMOOTHING * logs.mean(), nan=np.inf))

    @property
    def above_chance(self) -> bool:
        return _at_least(int(self.hits.sum()), len(self.hits), self.chance) < 0.01

    @property
    def at_chance(self) -> bool:
        """Whether there are enough images to be sure that it does little better than guessing."""
        count, bar = len(self.hits), self.chance + _NEAR_CHANCE
        if count < _FEWEST_FOR_CHANCE or self.above_chance or bar >= 1:
            return False
        return 1 - _at_least(int(self.hits.sum()) + 1, count, bar) < 0.01

    def renumbered(self, rows: slice = slice(None)) -> np.ndarray:
        """For each label, the output that goes with it best on these rows."""
        # Only the classes that occur are matched, since a model may have thousands.
        labels, answers = self.labels[rows], self.answers[rows]
        used, places = np.unique([labels, answers], return_inverse=True)
        counts = 0.5 * np.eye(len(used))  # A tie leaves a class where it is.
        np.add.at(counts, tuple(places.reshape(2, -1)), 1)
        outputs = np.arange(self.logits.shape[1])
        outputs[used] = used[scipy.optimize.linear_sum_assignment(counts, maximize=True)[1]]
        return outputs

    @functools.cached_property
    def permuted_hits(self) -> np.ndarray:
        """The hits with the classes in any order. Each half is scored in the other half's order.

        Fitting the order to the very images that score it would flatter any model.
        """
        middle = len(self.labels) // 2
        halves = slice(middle), slice(middle, None)
        labels = [
            self.renumbered(other)[self.labels[half]] for half, other in (halves, halves[::-1])
        ]
        return np.asarray(np.concatenate(labels) == self.answers)


def luck(hits: np.ndarray, others: np.ndarray) -> float:
    """How often luck alone would put `hits` this far ahead of `others` (McNemar's exact test)."""
    wins, losses = int((hits & ~others).sum()), int((others & ~hits).sum())
    return _at_least(wins, wins + losses, 0.5)


def mended(hits: np.ndarray, others: np.ndarray) -> float:
    """The share by which `hits` has fewer errors than `others`."""
    return float((hits.sum() - others.sum()) / max((~others).sum(), 1))


def _at_least(successes: int, trials: int, probability: float) -> float:
    if successes > trials:
        return 0.0
    return float(scipy.special.bdtrc(successes - 1, trials, probability)) if successes else 1.0
