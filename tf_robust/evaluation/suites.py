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
"""The note that gradients have been found useless or masked at a threat."""

_TARGETS = 9
_NEAR = 0.6
_CROSS_CHECKED = 32


class Step(NamedTuple):
    """A piece of `work` whose `name` is unique in its suite. An evaluation resumes between stages.

    Attributes:
        share: Roughly how much of the suite is done when this starts.
        work: If it is long, a generator of the name and share of each part that it starts.
    """

    name: str
    share: float
    work: Callable[[], Iterator[tuple[str, float]] | None]


def standard(driver: Driver, threat: Threat) -> Iterator[Step]:
    """AutoAttack (Croce and Hein 2020), or its randomised version for a stochastic model."""
    attacks, ledger = driver.attacks, driver.ledger
    sparse = isinstance(threat, L1)
    targets = min(_TARGETS, ledger.classifier.class_count - 1)

    def attack(name: str, search: Search, iterations: int, aim: int, restart: int) -> None:
        rows = ledger.survivors(threat)
        classes = driver.rivals[rows, aim] if aim >= 0 else aim
        driver.run(name, search, iterations, rows, threat.epsilon, classes, restart)

    # Each run: the attack, its length, a loss or the rank of its target class, and its number.
    runs = [("APGD-CE", attacks.apgd, 100, CROSS_ENTROPY, 0)]
    if ledger.classifier.stochastic:
        runs += [("APGD-DLR", attacks.apgd, 100, DLR, 0)]
        if f"{ESCALATED} {threat}" in driver.notes:
            runs += [(SQUARE, attacks.square, 5000, CROSS_ENTROPY, 0)]
    else:
        runs += [("APGD-CE", attacks.apgd, 100, CROSS_ENTROPY, n) for n in range(1, 5) if sparse]
        runs += [
            ("APGD-T", attacks.apgd, 100, n, n)
            for n in range(min(targets, 5) if sparse else targets)
        ]
        runs += [("FAB-T", attacks.fab, 100, n, n) for n in range(targets)]
        runs += [(SQUARE, attacks.square, 5000, CROSS_ENTROPY, 0)]
    costs = np.cumsum([0, *(10 if run[0] == SQUARE else 1 for run in runs)])
    for run, cost in zip(runs, costs, strict=False):
        yield Step(f"{run[0]} {run[-1] + 1}", cost / costs[-1], functools.partial(attack, *run))


def fast(driver: Driver, threat: Threat) -> Iterator[Step]:
    """Short attacks on every image, and long ones only on those that came close to falling.

    A gradient-free attack then cross-checks them. If they prove unreliable, `standard` follows.
    """
    yield Step("screening", 0, functools.partial(_screen, driver, threat))
    if f"{ESCALATED} {threat}" in driver.notes:
        yield from standard(driver, threat)


def _screen(driver: Driver, threat: Threat) -> Iterator[tuple[str, float]]:
    ledger, attacks = driver.ledger, driver.attacks
    short = 30 if isinstance(threat, L1) else 12
    lead = driver.logits[np.arange(len(ledger.labels)), ledger.labels, None] - driver.logits
    gap = np.take_along_axis(lead, driver.rivals[:, :1], 1)[:, 0] + 1e-12
    # For each image and rival, and in a last column for any rival: the share of the clean margin
    # that no attack has yet taken. It says how near they came, whatever the logits' scale.
    aims = np.column_stack([driver.rivals[:, :_TARGETS], np.full(len(gap), CROSS_ENTROPY)])
    left = np.full(aims.shape, np.inf)

    def attack(name: str, iterations: int, chosen: np.ndarray) -> None:
        rows, columns = np.nonzero(chosen & ~ledger.within(threat.epsilon)[:, None])
        margins = driver.run(
            name, attacks.short_apgd, iterations, rows, threat.epsilon, aims[rows, columns]
        )
        left[rows, columns] = np.minimum(left[rows, columns], -margins / gap[rows])
        left[ledger.within(threat.epsilon)] = np.inf

    targeted, likeliest = aims >= 0, np.arange(aims.shape[1]) < 3
    attack("short APGD-CE", short, ~targeted)
    yield "short APGD-T", 0.12
    attack("short APGD-T", short, targeted & likeliest)
    attack("short APGD-T", short, targeted & ~likeliest & (left.min(1, keepdims=True) < _NEAR))
    standing = len(ledger.survivors(threat))
    yield "long APGD", 0.5
    attack(
        "long APGD", 100, left <= np.sort(left, None)[min(max(standing // 2, 16), left.size - 1)]
    )
    late = standing - len(ledger.survivors(threat))

    yield SQUARE, 0.9
    rows = ledger.survivors(threat)
    rows = rows[np.argsort(left[rows].min(1), kind="stable")[:_CROSS_CHECKED]]
    outdone = False
    if not ledger.classifier.stochastic:
        margins = driver.run(SQUARE, attacks.short_square, 200, rows, threat.epsilon)
        outdone = bool((-margins / gap[rows] <= left[rows].min(1)).any())
    # Where gradients are sound, guessing never matches them, and more steps add next to nothing.
    if outdone or late > max(4, 0.015 * standing):
        driver.notes[f"{ESCALATED} {threat}"] = 1
