"""The sequences of attacks behind `--suite`. Each attack gets the images that still stand."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tf_robust.attacks.apgd import CROSS_ENTROPY, DLR
from tf_robust.attacks.search import Search
from tf_robust.evaluation.driver import Driver
from tf_robust.threats import L1, Threat

SQUARE = "Square"
ESCALATED = "escalated"
"""The note that `fast` leaves when it has found signs of masked gradients."""

_TARGETS = 9


class Stage(NamedTuple):
    """A piece of `work` whose `name` is unique in its suite. An evaluation resumes between stages.

    Attributes:
        share: Roughly how much of the suite is done when this starts.
    """

    name: str
    share: float
    work: Callable[[], object]


def standard(driver: Driver, threat: Threat) -> Iterator[Stage]:
    """AutoAttack (Croce and Hein 2020), or its randomised version for a stochastic model."""
    arsenal, ledger = driver.arsenal, driver.ledger
    sparse = isinstance(threat, L1)
    targets = min(_TARGETS, ledger.classifier.class_count - 1)

    def attack(name: str, search: Search, iterations: int, aim: int, restart: int) -> None:
        rows = ledger.survivors(threat)
        classes = driver.rivals[rows, aim] if aim >= 0 else aim
        driver.run(name, search, iterations, rows, threat.epsilon, classes, restart)

    # Each run: the attack, its length, a loss or the rank of its target class, and its number.
    runs = [("APGD-CE", arsenal.apgd, 100, CROSS_ENTROPY, 0)]
    if ledger.classifier.stochastic:
        runs += [("APGD-DLR", arsenal.apgd, 100, DLR, 0)]
    else:
        runs += [("APGD-CE", arsenal.apgd, 100, CROSS_ENTROPY, n) for n in range(1, 5) if sparse]
        runs += [("APGD-T", arsenal.apgd, 100, n, n) for n in range(min(targets, 5) if sparse else targets)]
        runs += [("FAB-T", arsenal.fab, 100, n, n) for n in range(targets)]
        runs += [(SQUARE, arsenal.square, 5000, CROSS_ENTROPY, 0)]
    costs = np.cumsum([0, *(10 if run[0] == SQUARE else 1 for run in runs)])
    for run, cost in zip(runs, costs, strict=False):
        yield Stage(f"{run[0]} {run[-1] + 1}", cost / costs[-1], functools.partial(attack, *run))


def fast(driver: Driver, threat: Threat) -> Iterator[Stage]:
    """Short attacks on every image, and long ones only on those that came close to falling.

    A gradient-free attack then cross-checks them. If they prove unreliable, `standard` follows.
    """
    yield Stage("screening", 0, functools.partial(_screen, driver, threat))
    if f"{ESCALATED} {threat}" in driver.notes:
        yield from standard(driver, threat)


def _screen(driver: Driver, threat: Threat) -> None:
    ledger, apgd = driver.ledger, driver.arsenal.short_apgd
    short = 30 if isinstance(threat, L1) else 12

    def attack(
        name: str, iterations: int, rows: np.ndarray, targets: int | np.ndarray, restart: int = 0
    ) -> np.ndarray:
        return driver.run(name, apgd, iterations, rows, threat.epsilon, targets, restart)

    lead = driver.logits[np.arange(len(ledger.labels)), ledger.labels, None] - driver.logits
    gap = np.take_along_axis(lead, driver.rivals[:, :1], 1)[:, 0] + 1e-12
    best = np.full(len(gap), -np.inf)
    rows = ledger.survivors(threat)
    best[rows] = attack("short APGD-CE", short, rows, CROSS_ENTROPY)

    rows = ledger.survivors(threat)
    targets = driver.rivals[rows, :_TARGETS].T
    rows, targets = np.tile(rows, len(targets)), targets.ravel()
    margins = attack("short APGD-T", short, rows, targets)
    np.maximum.at(best, rows, margins)

    # What is left of the clean margin says how near an attack came, whatever the logits' scale.
    standing = ~ledger.within(threat.epsilon, rows)
    rows, targets, left = rows[standing], targets[standing], (-margins / gap[rows])[standing]
    before = len(ledger.survivors(threat))
    chosen = np.argsort(left, kind="stable")[: max(before // 2, 32)]
    np.maximum.at(best, rows[chosen], attack("long APGD-T", 100, rows[chosen], targets[chosen]))
    rows = ledger.survivors(threat)
    late = before - len(rows)

    rows = rows[np.argsort(-best[rows] / gap[rows], kind="stable")[:32]]
    if ledger.classifier.stochastic:
        blind = np.full(len(rows), -np.inf)
    else:
        blind = driver.run(SQUARE, driver.arsenal.short_square, 300, rows, threat.epsilon)
    import os
    if os.environ.get("DBG"): print("late",late,before,"ratio",np.sort((blind+gap[rows])/(best[rows]+gap[rows])).round(2)[[0,len(rows)//2,-3,-2,-1]])
    if (blind >= best[rows]).any():
        driver.notes[f"{ESCALATED} {threat}"] = 1
