"""The fast suite's search: brief runs on every image, and more on those that nearly fell.

How much work an image gets depends on that image alone, and never on the others in its block.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tf_robust.attacks.annealed import Course
from tf_robust.evaluation.driver import Driver, NearMisses
from tf_robust.network.gradients import Estimated, Gradient
from tf_robust.threats import Ball, Linf

NAME = "annealed PGD"
POLISH = "polishing by Square"

_TARGETS = 9


class Round(NamedTuple):
    """One run on some of the classes of each image that still stands.

    Attributes:
        aims: The ranks of the classes to try, where 0 means any class and 1 the likeliest wrong
            one. A number instead takes that many of the classes that have come nearest.
        near: Skip whatever has kept more than this share of its clean margin in every run so far.
        course: That of annealed PGD, or None for Square, which only repays its cost in ℓ∞.
        resumes: Go on from the best point so far, and not from a fresh start.
    """

    aims: range | int
    near: float
    steps: int
    course: Course | None
    resumes: bool = False


_ANY = range(1)
ROUNDS = (
    Round(_ANY, np.inf, 12, Course(0.4, 1.5, noise=0.3, widening=2)),
    Round(range(1, 4), np.inf, 8, Course(1.0, 1.5, widening=2)),
    Round(range(4, 10), 0.6, 6, Course(0.3, 1.5, noise=0.5, shift=0.5)),
    Round(2, 0.7, 20, Course(0.25, 1, noise=0.3, widening=3)),
    Round(2, 0.6, 15, Course(1.5, 1.5, noise=0, shift=1)),
    Round(4, 0.3, 20, Course(0.15, 2, noise=0, shift=-1, widening=2)),
    Round(_ANY, 0.3, 20, Course(0.05, 0.5), resumes=True),
    Round(3, 0.2, 40, Course(0.4, 1, widening=3)),
    Round(range(1, 10), 0.12, 20, Course(0.3, 2, detour=0.3)),
    Round(3, 0.12, 40, Course(0.0, 3, widening=3)),
    Round(_ANY, 0.2, 400, None, resumes=True),
    Round(2, 0.08, 100, Course(0.3, 1.5, noise=0.5, shift=0.5, widening=1.5)),
    Round(2, 0.05, 100, Course(0.1, 2, widening=3)),
    Round(3, 0.06, 30, Course(0.05, 4, widening=2)),
    Round(range(1, 10), 0.06, 30, Course(0.1, 2, detour=0.2)),
    Round(2, 0.08, 60, Course(0.1, 8, widening=8)),
    Round(2, 0.08, 60, Course(0.4, 4, widening=4)),
    Round(2, 0.05, 60, Course(0.1, 3, widening=6)),
    Round(_ANY, 0.08, 50, Course(0.03, 1), resumes=True),
    Round(_ANY, 0.06, 1000, None, resumes=True),
    Round(_ANY, 0.03, 50, Course(0.0, 0.2), resumes=True),
)
"""The first rounds find which classes are near. The rest vary the course, since no one is best."""

COSTLY_ROUNDS = (
    Round(_ANY, np.inf, 10, Course(step=1.5, noise=0)),
    Round(range(1, 3), 0.4, 8, Course(step=1.5)),
    Round(_ANY, 0.1, 15, Course(step=0.5), resumes=True),
    Round(_ANY, 0.3, 1000, None, resumes=True),
)
"""For an estimated gradient, each step of which takes thousands of passes."""


def along(guide: Gradient) -> Sequence[Round]:
    return COSTLY_ROUNDS if isinstance(guide, Estimated) else ROUNDS


def search(driver: Driver, threat: Ball, guide: Gradient) -> Iterator[float]:
    """Runs the rounds along `guide`, and yields the share that is done after each."""
    ledger, rounds = driver.ledger, along(guide)
    name = f"{NAME} from queries" if isinstance(guide, Estimated) else NAME
    rivals = driver.rivals[:, :_TARGETS]
    aims = np.column_stack([np.full(len(rivals), -1), rivals])
    true = np.take_along_axis(driver.logits, ledger.labels[:, None], 1)
    leads = true - np.take_along_axis(driver.logits, np.c_[rivals[:, :1], rivals], 1) + 1e-12
    # For each image and aim, the share of the clean margin that no run has taken yet. It says how
    # near the image came to falling, whatever the scale of the logits.
    left, misses = np.full(aims.shape, np.inf), NearMisses(ledger.images)
    for number, round_ in enumerate(rounds):
        chosen = _chosen(round_, left) & ~ledger.within(threat.epsilon)[:, None]
        rows, columns = np.nonzero(chosen)
        if round_.course or (isinstance(threat, Linf) and not ledger.classifier.stochastic):
            attacks = driver.attacks
            margins = driver.run(
                name if round_.course else POLISH,
                attacks.annealed(guide).on(round_.course) if round_.course else attacks.polish,
                round_.steps,
                rows,
                threat.epsilon,
                aims[rows, columns],
                number,
                starts=misses.points if round_.resumes else None,
                misses=misses,
            )
            left[rows, columns] = np.fmin(left[rows, columns], -margins / leads[rows, columns])
            left[:, 0] = np.fmin(left[:, 0], -misses.margins / leads[:, 0])
        yield (number + 1) / len(rounds)


def _chosen(round_: Round, left: np.ndarray) -> np.ndarray:
    if isinstance(round_.aims, range):
        ranks = np.isin(np.arange(left.shape[1]), round_.aims)
        return np.asarray(ranks & (left.min(1, keepdims=True) <= round_.near))
    # "Any class" would only repeat the nearest one, so it comes last.
    order = np.c_[np.full(len(left), np.inf), left[:, 1:]].argsort(1).argsort(1)
    return np.asarray((order < round_.aims) & (left <= round_.near))
