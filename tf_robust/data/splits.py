"""Training, validation and test images. Splits depend on the data alone, never on a run's seed."""

import dataclasses
from collections.abc import Callable

import numpy as np

from tf_robust.data import storage
from tf_robust.data.pool import Pool
from tf_robust.ground.errors import InputError

TWINS_BY_CHANCE = 0.01
"""The share of one set that may be found in another, without a leak being the cause."""

_SEED = 20200917
_NATURAL_DUPLICATES = 0.25
_MOST_COMPARED_BYTES = 2 << 30


@dataclasses.dataclass(frozen=True)
class Splits:
    """What a source provides. One without splits of its own is all `train`.

    Attributes:
        test_is_drawn: The source had no test images, so some were held out from `train`.
    """

    train: Pool
    validation: Pool | None = None
    test: Pool | None = None
    test_is_drawn: bool = False

    def map(self, function: Callable[[Pool], Pool]) -> "Splits":
        return Splits(
            function(self.train),
            function(self.validation) if self.validation else None,
            function(self.test) if self.test else None,
            self.test_is_drawn,
        )

    def for_testing(self) -> Pool:
        """The split that evaluation uses."""
        return self.test or self.validation or self.train

    def completed(self, *, need_test: bool = True) -> "Splits":
        """Holds out, from `train`, the splits that are missing.

        Validation comes first, so that it is the same whether or not a test set is supplied.
        """
        train, validation, test = self.train, self.validation, self.test
        count = len(train)
        if validation is None:
            train, validation = hold_out(train, min(count // 10, max(200, count // 50), 2000))
        if test is None and need_test:
            train, test = hold_out(train, min(count // 5, 10_000))
        for supplied in filter(None, (self.validation, self.test)):
            _refuse_overlap(train, supplied)
        return Splits(train, validation, test, test is not self.test)


def hold_out(pool: Pool, count: int) -> tuple[Pool, Pool]:
    """Splits off about `count` images, in each class's proportion. Returns the rest, and them.

    Every class keeps at least one image, and copies of one file stay together.
    """
    keys = np.random.RandomState(_SEED).permutation(len(pool)) if pool.keys is None else pool.keys
    labels = np.zeros(len(pool), np.int32) if pool.labels is None else pool.labels
    order = np.lexsort((keys, labels))
    held = np.zeros(len(pool), bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        share = min(max(round(len(members) * count / len(pool)), 1), len(members) - 1)
        held[members] = keys[members] < keys[members[share]]
    if not held.any():
        raise InputError(
            f"There are too few different images in {pool.name} to hold any out for validation "
            "and testing. Each class needs at least three."
        )
    return pool.select(np.flatnonzero(~held)), pool.select(np.flatnonzero(held))


def compared(pool: Pool) -> np.ndarray:
    """The fingerprints by which leaks are found: those of the first 2 GiB of `pool`."""
    count = len(pool) * _MOST_COMPARED_BYTES // storage.size_of(pool.images)
    return pool.head(max(count, 1)).fingerprints()


def _refuse_overlap(train: Pool, held_out: Pool) -> None:
    """Scoring on training images would overstate accuracy. A few twins occur in any large set."""
    if (share := np.isin(compared(held_out), compared(train)).mean()) > _NATURAL_DUPLICATES:
        raise InputError(
            f"{share:.0%} of the held-out images of {held_out.name} are training images too. "
            "Supply others, or none to have some held out. `tf-robust check` lists duplicates."
        )
