"""Runs a suite over a whole pool in one norm, a block at a time so that memory stays bounded."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_robust.data import storage
from tf_robust.data.pool import Pool
from tf_robust.evaluation import distances, examples, queries, transfer
from tf_robust.evaluation.audit import Audit, Auditor
from tf_robust.evaluation.driver import AttackSet, Driver
from tf_robust.evaluation.journal import Journal
from tf_robust.evaluation.ledger import Ledger
from tf_robust.evaluation.results import Example, ThreatResult
from tf_robust.evaluation.suites import Step, Suite
from tf_robust.ground.errors import InputError
from tf_robust.network import Classifier
from tf_robust.runtime import parallel
from tf_robust.threats import Threat

Progress = Callable[[str, float], None]
"""Told what is running, and the share of the work that is done."""

_BLOCK_PIXELS = 1 << 24
_GALLERY = 8
_AUDITED = (8, 32)
_TRANSFERRED = "transferred"
_NO_GRADIENT = Audit("", (), exact=False, trusted=False, differentiable=False)


def check_suite(suite: str) -> None:
    if suite not in ("standard", "fast", "pgd"):
        raise InputError(f"The suite must be standard, fast or pgd, not {suite!r}.")


def blocks(pool: Pool) -> Iterator[np.ndarray]:
    """The rows of `pool` in blocks that are attacked one after another."""
    return pool.chunks(storage.rows_per_chunk(pool.image_shape, _BLOCK_PIXELS))


def audits_of(classifier: Classifier, pool: Pool, threats: Sequence[Threat]) -> dict[Threat, Audit]:
    """Audits the gradient once for each threat, on images from all over `pool`."""
    count = min(int(np.clip(classifier.batch_size // 16, *_AUDITED)), len(pool))
    rows = np.sort(np.random.default_rng(0).choice(len(pool), count, replace=False))
    auditor = Auditor(classifier, pool.floats(rows))
    return {threat: auditor(threat) for threat in threats}


@dataclasses.dataclass
class SuiteRun:
    """The settings of an evaluation, and the clean `logits` of its `pool`.

    Attributes:
        sources: By name, the losses whose PGD examples are tried on the model.
        distance_rows: The images that get a search for their smallest distance.
        folder: Where progress is kept.
        has_gradients: False for a model that can only be queried.
        origin: The model that such a one came from, on which gradient attacks then run.
    """

    classifier: Classifier
    pool: Pool
    logits: np.ndarray
    suite: str
    seed: int
    sources: Mapping[str, transfer.LossMaker] = dataclasses.field(default_factory=dict)
    distance_rows: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    keep_adversarial: bool = False
    folder: Path | None = None
    has_gradients: bool = True
    origin: Classifier | None = None

    def run(
        self, threats: Sequence[Threat], tell: Progress
    ) -> tuple[list[ThreatResult], np.ndarray]:
        """The results for `threats` of one norm, and the distances of `distance_rows`."""
        threats = sorted(threats, key=lambda threat: threat.epsilon)
        attacked = self.origin or self.classifier
        audits = dict.fromkeys(threats, _NO_GRADIENT)
        if not self._is_black_box:
            audits = audits_of(attacked, self.pool, threats)
        attacks = AttackSet(attacked, threats[0])
        self._queries = AttackSet(self.classifier, threats[0])
        losses = {**self.sources, "": transfer.cross_entropy_of(attacked)}
        crafters = {
            threat: {name: transfer.crafter(loss, threat) for name, loss in losses.items()}
            for threat in threats
        }
        identity = self._identity(threats) if self.folder else None
        parts: dict[Threat, list[ThreatResult]] = collections.defaultdict(list)
        found = []
        for rows in blocks(self.pool):
            labels, logits = self.pool.require_labels()[rows], self.logits[rows]
            ledger = Ledger(
                self.classifier, threats, self.pool.floats(rows), labels, logits.argmax(1)
            )
            driver = Driver(ledger, attacks, logits, int(rows[0]), self.seed)
            journal = Journal(self.folder, (identity, int(rows[0])), driver)
            steps = [
                (threat, step)
                for threat in threats
                for step in self._steps(driver, threat, audits[threat], crafters[threat])
            ]
            for doing, share in _worked_through(steps, journal):
                tell(doing, (rows[0] + share * len(rows)) / len(self.pool))
            for threat, names in zip(threats, ledger.broken_by, strict=True):
                parts[threat].append(self._block_result(driver, threat, audits[threat], names))
            found.append(ledger.distance)
        return [_merged(parts[t]) for t in threats], np.concatenate(found)[self.distance_rows]

    def _steps(
        self, driver: Driver, threat: Threat, audit: Audit, crafters: dict[str, parallel.Compiled]
    ) -> Iterator[Step]:
        if not self._is_black_box:
            yield from Suite(self.suite, self.classifier, audit).steps(driver, threat, crafters[""])
        if not self.has_gradients:
            guide = next(iter(audit.guides), None)
            yield queries.step(driver, threat, self.suite, self._queries, guide)
        for name in self.sources:
            work = functools.partial(_transfer, driver, name, threat, crafters[name])
            yield Step(f"transfer from {name}", 0.2, work)
        rows = self.distance_rows - driver.offset
        rows = rows[(rows >= 0) & (rows < len(driver.logits))]
        if len(rows) and threat == driver.ledger.threats[-1]:
            work = functools.partial(distances.shrink, driver, rows, audit.guides)
            yield Step(distances.NAME, len(rows) / len(driver.logits), work)

    def _block_result(
        self, driver: Driver, threat: Threat, audit: Audit, broken_by: np.ndarray
    ) -> ThreatResult:
        ledger = driver.ledger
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
        adversarial = hold = None
        if self.keep_adversarial:
            adversarial, hold = examples.deepened(driver, threat, audit.guides)
        return ThreatResult(
            threat,
            self.suite,
            self._title(audit),
            broken_by,
            {name: driver.notes[f"{_TRANSFERRED} {threat} {name}"] for name in self.sources},
            gallery,
            adversarial,
            hold,
            gradient_fault=audit.fault,
            trusted=audit.trusted,
            black_box=self._is_black_box,
        )

    @property
    def _is_black_box(self) -> bool:
        return not self.has_gradients and self.origin is None

    def _title(self, audit: Audit) -> str:
        if self._is_black_box:
            return "Square, by queries alone"
        title = Suite(self.suite, self.classifier, audit).title
        return title if self.has_gradients else f"{title} on the source + {queries.NAME}"

    def _identity(self, threats: Sequence[Threat]) -> tuple[object, ...]:
        settings = (self.suite, self.seed, sorted(self.sources), len(self.distance_rows))
        models = [model.digest() for model in (self.classifier, self.origin) if model]
        return models, self.pool.digest(), threats, settings


def _worked_through(
    steps: list[tuple[Threat, Step]], journal: Journal
) -> Iterator[tuple[str, float]]:
    """Does the steps that are not done yet. It yields what runs and the share that is done."""
    costs = np.cumsum([0, *(step.cost for _, step in steps)])
    for (threat, step), before in zip(steps, costs, strict=False):
        if (key := f"{threat.epsilon} {step.name}") not in journal.done:
            yield f"{threat} {step.name}", before / costs[-1]
            for share in step.work() or ():
                yield f"{threat} {step.name}", (before + share * step.cost) / costs[-1]
            journal.finish(key)
    journal.save()


def _transfer(driver: Driver, source: str, threat: Threat, make: Callable[..., np.ndarray]) -> None:
    """Tries every correctly classified image, so that the black-box figure stands by itself."""
    wrong = driver.craft("transfer", make, np.flatnonzero(driver.ledger.distance > 0))
    driver.notes[f"{_TRANSFERRED} {threat} {source}"] = float((~wrong).sum() / len(driver.logits))


def _merged(parts: list[ThreatResult]) -> ThreatResult:
    sizes = [len(part.broken_by) for part in parts]

    def joined(field: str) -> Any:
        arrays = [getattr(part, field) for part in parts]
        return None if arrays[0] is None else np.concatenate(arrays)

    return dataclasses.replace(
        parts[0],
        broken_by=joined("broken_by"),
        transfers={
            name: float(np.average([part.transfers[name] for part in parts], weights=sizes))
            for name in parts[0].transfers
        },
        gallery=[example for part in parts for example in part.gallery][:_GALLERY],
        adversarial=joined("adversarial"),
        holds_in_8_bits=joined("holds_in_8_bits"),
    )
