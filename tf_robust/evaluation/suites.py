"""The sequences of attacks behind `--suite`. Each attack gets the images that still stand."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tf_robust.attacks.apgd import CROSS_ENTROPY, DLR
from tf_robust.attacks.search import Search
from tf_robust.evaluation import rounds
from tf_robust.evaluation.audit import Audit
from tf_robust.evaluation.driver import Driver
from tf_robust.network import Classifier
from tf_robust.network.gradients import Own
from tf_robust.threats import L1, Ball

SQUARE = "Square"
PGD20 = "PGD-20"

_TARGETS = 9
_QUERIES = 5000


class Step(NamedTuple):
    """A piece of `work` whose `name` is unique in its suite. An evaluation resumes between steps.

    Attributes:
        cost: Roughly how long it takes, where 100 iterations of APGD count as 1.
        work: If it is long, a generator of the share of it that is done.
    """

    name: str
    cost: float
    work: Callable[[], Iterator[float] | None]


class Suite:
    """The attacks that a suite's `name` stands for, once the gradient has had its `audit`.

    Attributes:
        title: What runs, in words.
    """

    def __init__(self, name: str, classifier: Classifier, audit: Audit) -> None:
        # Without a gradient of the model's own, neither APGD nor PGD-20 can run.
        self._base = name if audit.differentiable else "fast"
        self._guides = audit.guides if audit.fault or self._base == "fast" else ()
        if self._base == "standard":
            self._guides = tuple(guide for guide in self._guides if guide != Own())
        has_square = self._base == "standard" and not classifier.stochastic
        self._adds_square = not has_square and (
            not audit.exact or (name == "standard" and bool(audit.fault))
        )
        autoattack = "AutoAttack, randomised" if classifier.stochastic else "AutoAttack"
        parts = [{"standard": autoattack, "fast": "fast suite", "pgd": PGD20}[self._base]]
        if others := [guide.name for guide in self._guides if audit.fault and guide != Own()]:
            parts.append(f"{' and '.join(others)} gradients")
        self.title = " + ".join([*parts, *[SQUARE] * self._adds_square])

    def steps(
        self, driver: Driver, threat: Ball, pgd20: Callable[..., np.ndarray]
    ) -> Iterator[Step]:
        """The suite's own attacks, and then those that the audit calls for."""

        def run_pgd20() -> None:
            driver.craft(PGD20, pgd20, driver.ledger.survivors(threat))

        if self._base == "pgd":
            yield Step(PGD20, 0.2, run_pgd20)
        if self._base == "standard":
            yield from _autoattack(driver, threat)
        for guide in self._guides:
            work = functools.partial(rounds.search, driver, threat, guide)
            yield Step(f"{rounds.NAME}, {guide.name} gradient", 2, work)
        if self._adds_square:
            yield _step(driver, threat, SQUARE, driver.attacks.square, _QUERIES, CROSS_ENTROPY, 0)


def _autoattack(driver: Driver, threat: Ball) -> Iterator[Step]:
    """AutoAttack (Croce and Hein 2020), or its randomised version for a stochastic model."""
    attacks, classifier = driver.attacks, driver.ledger.classifier
    step = functools.partial(_step, driver, threat)
    sparse = isinstance(threat, L1)
    targets = min(_TARGETS, classifier.class_count - 1)
    yield step("APGD-CE", attacks.apgd, 100, CROSS_ENTROPY, 0)
    if classifier.stochastic:
        yield step("APGD-DLR", attacks.apgd, 100, DLR, 0)
        return
    for restart in range(1, 5 if sparse else 1):
        yield step("APGD-CE", attacks.apgd, 100, CROSS_ENTROPY, restart)
    for rank in range(min(targets, 5) if sparse else targets):
        yield step("APGD-T", attacks.apgd, 100, rank, rank)
    for rank in range(targets):
        yield step("FAB-T", attacks.fab, 100, rank, rank)
    yield step(SQUARE, attacks.square, _QUERIES, CROSS_ENTROPY, 0)


def _step(
    driver: Driver, threat: Ball, name: str, search: Search, length: int, aim: int, restart: int
) -> Step:
    """One run of an attack. `aim` is an untargeted loss, or the rank of the target class."""

    def work() -> None:
        rows = driver.ledger.survivors(threat)
        classes = driver.rivals[rows, aim] if aim >= 0 else aim
        driver.run(name, search, length, rows, threat.epsilon, classes, restart)

    return Step(f"{name} {restart + 1}", 10 if name == SQUARE else 1, work)
