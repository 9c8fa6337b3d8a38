"""Chooses a few rows that stand for a whole set, whether or not it is sorted by class."""

import numpy as np

_FALSE_ALARMS = 1e-4
"""The most often that a shuffled set is taken for a sorted one."""

_TOLERATED = 0.25
"""How far a class may be from its share before its order matters, however large the set."""


def fair_rows(labels: np.ndarray, count: int) -> np.ndarray:
    """The first `count` rows, or rows of each class in proportion if the labels are in order.

    Rows that are drawn in proportion come mixed, and a smaller sample is the start of a larger one.
    """
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if not _in_order(classes, sizes, count):
        return np.arange(count)
    order = np.lexsort((np.random.RandomState(0).permutation(len(classes)), classes))
    rank = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return order[np.argsort((rank + 0.5) / np.repeat(sizes, sizes), kind="stable")[:count]]


def _in_order(classes: np.ndarray, sizes: np.ndarray, count: int) -> bool:
    """Whether each class is in one run, or some start of the set is too lopsided to be chance."""
    import scipy.stats  # Takes half a second, and most runs never sample.

    total = len(classes)
    if 1 < len(sizes) < total and np.count_nonzero(np.diff(classes)) < len(sizes):
        return True
    lengths = np.array([count, *(total >> np.arange(1, total.bit_length()))])[:, None]
    found = np.stack([np.bincount(classes[:n], minlength=len(sizes)) for n in lengths[:, 0]])
    share = sizes / total
    expected = lengths * share
    # The tails of drawing with replacement bound those of drawing without, and are far quicker.
    law = scipy.stats.binom(lengths, share)
    chance = np.minimum(law.cdf(found), law.sf(found - 1))
    unlikely = 2 * found.size * chance < _FALSE_ALARMS
    return bool((unlikely & (np.abs(found - expected) > _TOLERATED * expected)).any())
