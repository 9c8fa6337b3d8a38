"""Runs a suite over a whole pool in one norm, a block at a time so that memory stays bounded."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tf_robust.data import storage
from tf_robust.data.pool import Pool
from tf_robust.evaluation import distances, suites, transfer
from tf_robust.evaluation.driver import AttackSet, Driver
from tf_robust.evaluation.journal import Journal
from tf_robust.evaluation.ledger import Ledger
from tf_robust.evaluation.results import Example, ThreatResult
from tf_robust.ground.errors import InputError
from tf_robust.network import Classifier
from tf_robust.runtime import parallel
from tf_robust.threats import Threat

Progress = Callable[[str, float], None]
"""Told what is running, and the share of the work that is done."""

_BLOCK_PIXELS = 1 << 24
_GALLERY = 8
_TRANSFERRED = "transferred"


def check_suite(suite: str) -> None:
    if suite not in ("standard", "fast", "pgd"):
        raise InputError(f"The suite must be standard, fast or pgd, not {suite!r}.")


@dataclasses.dataclass
class SuiteRun:
    """The settings of an evaluation, and the clean `logits` of its `pool`.

    Attributes:
        sources: By name, the losses whose PGD examples are tried on the model.
        distance_count: How many of the first images get a search for their smallest distance.
        blind: Gradients are known to be useless on some images, so `fast` escalates at once.
        escalated: Filled with the threats at which `fast` escalated.
    """

    classifier: Classifier
    pool: Pool
    logits: np.ndarray
    suite: str
    seed: int
    sources: dict[str, transfer.LossMaker]
    distance_count: int
    keep_adversarial: bool
    blind: bool
    folder: Path | None
    escalated: set[Threat] = dataclasses.field(default_factory=set)

    def run(
        self, threats: Sequence[Threat], tell: Progress
    ) -> tuple[list[ThreatResult], np.ndarray]:
        """The results for `threats` of one norm, and the first images' distances."""
        threats = sorted(threats, key=lambda threat: threat.epsilon)
        attacks = AttackSet(self.classifier, threats[0])
        losses = {**self.sources, "": transfer.cross_entropy_of(self.classifier)}
        crafters = {
            (name, threat): transfer.crafter(loss, threat)
            for name, loss in losses.items()
            for threat in threats
        }
        identity = self._identity(threats) if self.folder else None
        parts: dict[Threat, list[ThreatResult]] = collections.defaultdict(list)
        found = []

        def announce(rows: np.ndarray, threat: Threat, name: str, share: float) -> None:
            share = (threats.index(threat) + share) / len(threats)
            tell(f"{threat} {name}", (rows[0] + share * len(rows)) / len(self.pool))

        for rows in self.pool.chunks(storage.rows_per_chunk(self.pool.image_shape, _BLOCK_PIXELS)):
            labels, logits = self.pool.require_labels()[rows], self.logits[rows]
            ledger = Ledger(
                self.classifier, threats, self.pool.floats(rows), labels, logits.argmax(1)
            )
            driver = Driver(ledger, attacks, logits, int(rows[0]), self.seed)
            journal = Journal(self.folder, (identity, int(rows[0])), driver)
            for threat, (name, share, work) in self._stages(driver, crafters):
                if (stage := f"{threat.epsilon} {name}") not in journal.done:
                    announce(rows, threat, name, share)
                    for part in work() or ():
                        announce(rows, threat, *part)
                    journal.finish(stage)
            journal.save()
            for threat, names in zip(threats, ledger.broken_by, strict=True):
                parts[threat].append(self._block_result(driver, threat, names))
            found.append(ledger.distance)
        return [_merged(parts[t]) for t in threats], np.concatenate(found)[: self.distance_count]

    def _stages(
        self, driver: Driver, crafters: dict[tuple[str, Threat], parallel.Compiled]
    ) -> Iterator[tuple[Threat, suites.Step]]:
        for threat in driver.ledger.threats:
            if self.blind:
                driver.notes[f"{suites.ESCALATED} {threat}"] = 1
            if self.suite == "pgd":
                pgd = functools.partial(_pgd, driver, threat, crafters["", threat])
                yield threat, suites.Step("PGD-20", 0, pgd)
            else:
                suite = suites.standard if self.suite == "standard" else suites.fast
                yield from zip(itertools.repeat(threat), suite(driver, threat))
            for name in self.sources:
                work = functools.partial(_transfer, driver, name, threat, crafters[name, threat])
                yield threat, suites.Step(f"transfer from {name}", 1, work)
        rows = np.arange(min(self.distance_count - driver.offset, len(driver.logits)))
        if len(rows):
            work = functools.partial(distances.shrink, driver, rows)
            yield driver.ledger.threats[-1], suites.Step(distances.NAME, 1, work)

    def _block_result(self, driver: Driver, threat: Threat, broken_by: np.ndarray) -> ThreatResult:
        ledger = driver.ledger
        if self.suite == "fast" and f"{suites.ESCALATED} {threat}" in driver.notes:
            self.escalated.add(threat)
        broken = np.flatnonzero((broken_by != "") & (ledger.distance > 0))
        gallery = [
            Example(
                driver.offset + row,
                ledger.images[row].copy(),
                ledger.adversarial[row].copy(),
                int(ledger.prediction[row]),
                ledger.distance[row],
            )
            for row in broken[:_GALLERY].tolist()
        ]
        adversarial = None
        if self.keep_adversarial:
            adversarial = np.where(
                (broken_by != "")[:, None, None, None], ledger.adversarial, ledger.images
            )
        transfers = {name: driver.notes[f"{_TRANSFERRED} {threat} {name}"] for name in self.sources}
        return ThreatResult(
            threat, self.suite, self._attack_name(), broken_by, transfers, gallery, adversarial
        )

    def _attack_name(self) -> str:
        autoattack = "AutoAttack, randomised" if self.classifier.stochastic else "AutoAttack"
        return {"standard": autoattack, "fast": "fast suite", "pgd": "PGD-20"}[self.suite]

    def _identity(self, threats: Sequence[Threat]) -> tuple[object, ...]:
        settings = (self.suite, self.seed, sorted(self.sources), self.distance_count)
        return self.classifier.digest(), self.pool.digest(), threats, settings


def _pgd(driver: Driver, threat: Threat, make: Callable[..., np.ndarray]) -> None:
    driver.craft("PGD-20", make, driver.ledger.survivors(threat))


def _transfer(driver: Driver, source: str, threat: Threat, make: Callable[..., np.ndarray]) -> None:
    """Tries every correctly classified image, so that the black-box figure stands by itself."""
    wrong = driver.craft("transfer", make, np.flatnonzero(driver.ledger.distance > 0))
    driver.notes[f"{_TRANSFERRED} {threat} {source}"] = float((~wrong).sum() / len(driver.logits))


def _merged(parts: list[ThreatResult]) -> ThreatResult:
    sizes = [len(part.broken_by) for part in parts]
    adversarial = [part.adversarial for part in parts if part.adversarial is not None]
    return dataclasses.replace(
        parts[0],
        broken_by=np.concatenate([part.broken_by for part in parts]),
        transfers={
            name: float(np.average([part.transfers[name] for part in parts], weights=sizes))
            for name in parts[0].transfers
        },
        gallery=[example for part in parts for example in part.gallery][:_GALLERY],
        adversarial=np.concatenate(adversarial) if adversarial else None,
    )
