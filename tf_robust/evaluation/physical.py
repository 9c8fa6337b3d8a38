"""What the suites run against a patch, and against rotations and shifts."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from tf_robust.attacks.annealed import Course
from tf_robust.attacks.patches import STEEPEST, PatchAscent, SparseRS
from tf_robust.attacks.poses import PoseSearch
from tf_robust.evaluation.audit import Audit
from tf_robust.evaluation.driver import Driver, NearMisses, draws_for
from tf_robust.evaluation.suites import Step
from tf_robust.network import Classifier
from tf_robust.threats import Patch, Spatial

GRID = "grid search"
ASCENT = "patch ascent"
SPARSE_RS = "Sparse-RS"

_TARGETS = 9
_QUERIES = (*[500] * 6, 2000)
_BOLD, _GENTLE = Course(softness=0.3, step=0.6), Course(softness=0.03, step=0.2)


class PoseSuite:
    """A grid of 31 angles and 5 × 5 shifts, and further poses that the standard suite triples."""

    title = GRID

    def __init__(self, name: str, classifier: Classifier, threat: Spatial) -> None:
        self._search = PoseSearch(classifier.frozen, classifier.image_shape, threat, fused=True)
        self._further = 900 if name == "standard" else 300

    def steps(self, driver: Driver) -> Iterator[Step]:
        def work() -> Iterator[float]:
            threat = self._search.threat
            rows = driver.ledger.survivors(threat)
            for part in driver.batches(len(rows)):
                driver.run(GRID, self._search, self._further, rows[part], threat.epsilon)
                yield (part[-1] + 1) / len(rows)

        yield Step(GRID, 4, work)


class PatchSuite:
    """Gradients from many places, more steps at the best of those, and then Sparse-RS.

    Args:
        origin: The model that lends its gradients, which is usually the `classifier` itself.
    """

    def __init__(
        self, name: str, classifier: Classifier, origin: Classifier, threat: Patch, audit: Audit
    ) -> None:
        problem = (origin.frozen, origin.image_shape, threat)
        self.ascents = [
            PatchAscent(*problem, fused=False, gradient=guide, draws=draws_for(origin))
            for guide in audit.guides
        ]
        self._queries = SparseRS(classifier.frozen, *problem[1:], fused=False)
        self._thorough = name == "standard"
        self._from_scratch = self._thorough or not audit.exact
        self.title = " + ".join([*[ASCENT] * bool(self.ascents), SPARSE_RS])

    def steps(self, driver: Driver) -> Iterator[Step]:
        threat = self._queries.threat

        def from_scratch() -> Iterator[float]:
            """A run seldom leaves its first good place, so several compete and the best goes on."""
            misses = NearMisses(driver.ledger.images)
            for run, queries in enumerate(_QUERIES, 1):
                rows = driver.ledger.survivors(threat)
                search = (SPARSE_RS, self._queries, queries, rows, threat.epsilon)
                starts = misses.points if run == len(_QUERIES) else None
                driver.run(*search, restart=run, starts=starts, misses=misses)
                yield run / len(_QUERIES)

        for ascent in self.ascents:
            work = functools.partial(self._narrow_down, driver, threat, ascent)
            yield Step(f"{ASCENT}, {ascent.gradient.name} gradient", 10, work)
        if self._from_scratch:
            yield Step(SPARSE_RS, 10, from_scratch)

    def _narrow_down(self, driver: Driver, threat: Patch, ascent: PatchAscent) -> Iterator[float]:
        ledger, shape = driver.ledger, driver.ledger.classifier.image_shape
        count, misses, restarts = len(ledger.labels), NearMisses(ledger.images), itertools.count()
        aims = np.column_stack([np.full(count, -1), driver.rivals[:, :_TARGETS]])
        last = np.subtract(threat.places(shape), 1)

        def tried(corners: np.ndarray, targets: np.ndarray, steps: int) -> np.ndarray:
            """For each image and each of its corners with its target, the margin reached."""
            rows, margins = ledger.survivors(threat), np.zeros(targets.shape)
            # Column by column, so that an image that falls is spared the rest.
            margins[rows] = (
                driver.run(
                    ASCENT,
                    ascent.on(_BOLD),
                    steps,
                    np.tile(rows, targets.shape[1]),
                    threat.epsilon,
                    targets[rows].T.ravel(),
                    next(restarts),
                    misses=misses,
                    given={"corner": corners[rows].swapaxes(0, 1).reshape(-1, 2)},
                )
                .reshape(margins[rows].T.shape)
                .T
            )
            return margins

        def best(margins: np.ndarray, keep: int, *columns: np.ndarray) -> list[np.ndarray]:
            order = np.argsort(-margins, 1)[:, :keep]
            return [values[np.arange(count)[:, None], order] for values in columns]

        steepest = np.full((*aims.shape, 2), STEEPEST)
        tried(steepest[:, :1], aims[:, :1], 12)
        (aims,) = best(tried(steepest, aims, 6), 3, aims)
        yield 0.1
        lines = (
            np.unique(np.linspace(0, end, 10 if self._thorough else 7).round()) for end in last
        )
        corners = np.tile(np.array(list(itertools.product(*lines)), int), (count, 1, 1))
        margins = tried(corners, np.full(corners.shape[:2], -1), 5)
        yield 0.4
        (corners,) = best(margins, 8 if self._thorough else 4, corners)
        corners, aims = corners.repeat(aims.shape[1], 1), np.tile(aims, corners.shape[1])
        corners, aims = best(tried(corners, aims, 12), 4 if self._thorough else 2, corners, aims)
        yield 0.6
        # The grid is coarse, so the places around the best are tried in ever smaller steps.
        around = np.array(list(itertools.product((0, -1, 1), repeat=2)))
        for parts in (16, 32):
            stride, keep = np.maximum(last // parts, 1), corners.shape[1]
            corners = (corners[:, :, None] + around * stride).reshape(count, -1, 2).clip(0, last)
            aims = aims.repeat(len(around), 1)
            corners, aims = best(tried(corners, aims, 10), max(keep // 2, 1), corners, aims)
        yield 0.8
        tried(corners, aims, 60)
        for name, search, steps in (
            (SPARSE_RS, self._queries, 500),
            (ASCENT, ascent.on(_GENTLE), 40),
        ):
            rows, onwards = ledger.survivors(threat), {"starts": misses.points, "misses": misses}
            driver.run(name, search, steps, rows, threat.epsilon, **onwards)  # type: ignore[arg-type]
