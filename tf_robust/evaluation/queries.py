"""Attacks on a model without gradients, such as a file that ships to a phone.

Gradient attacks run on the model that it came from, if there is one, and are verified on the file.
Square then goes on with queries to the file itself.
"""

import functools
from typing import Any

import numpy as np

from tf_robust.attacks.annealed import Course
from tf_robust.data import Pool
from tf_robust.evaluation.driver import AttackSet, Driver, NearMisses
from tf_robust.evaluation.suites import Step
from tf_robust.ground.errors import InputError
from tf_robust.network import Classifier, OpenedModel
from tf_robust.network.gradients import Gradient
from tf_robust.threats import Ball

NAME = "queries"

_QUERIES = {"standard": 5000, "fast": 1000, "pgd": 1000}
_NEAR = 0.25
"""The fast suite only queries images that have at most this share of their clean margin left."""
_COMPARED, _LEAST_AGREEMENT = 200, 0.8


def origin_of(shipped: Classifier, source: Any, pool: Pool) -> Classifier:
    """Opens the model that `shipped` came from. An unrelated one would overstate its robustness."""
    opened = OpenedModel.of(source)
    if not opened.has_gradients:
        raise InputError(f"The --source {opened.name} has no gradients. Give the Keras model.")
    origin = opened.settled(pool).classifier(pool.image_shape)
    images = pool.first(_COMPARED)
    theirs, logits = origin.logits_of(images), shipped.logits_of(images)
    agreement = np.mean(theirs.argmax(1) == logits.argmax(1)) * (theirs.shape == logits.shape)
    if agreement < _LEAST_AGREEMENT:
        raise InputError(
            f"The --source {opened.name} gives the file's answer on only {agreement:.0%} of "
            f"{len(images)} images, so the file cannot have come from it. Give the model that was "
            "exported."
        )
    return origin


def step(driver: Driver, threat: Ball, suite: str, own: AttackSet, guide: Gradient | None) -> Step:
    """The queries that follow `driver`'s attacks along `guide`, or stand alone without one.

    Args:
        own: The attacks that query the file itself.
    """
    asking = Driver(driver.ledger, own, driver.logits, driver.offset, driver.seed)
    return Step(NAME, 5, functools.partial(_query, driver, asking, threat, suite, guide))


def _query(
    driver: Driver, asking: Driver, threat: Ball, suite: str, guide: Gradient | None
) -> None:
    ledger, count = driver.ledger, _QUERIES[suite]
    rows = ledger.survivors(threat)
    if guide is None:
        asking.run(NAME, asking.attacks.square, count, rows, threat.epsilon)
        return
    misses, search = NearMisses(ledger.images), driver.attacks.annealed(guide).on(Course(0.3, 1.5))
    driver.run("annealed PGD", search, 30, rows, threat.epsilon, misses=misses)
    rows = ledger.survivors(threat)
    if suite != "standard":
        ranked = np.sort(driver.logits[rows], 1)
        rows = rows[-misses.margins[rows] <= _NEAR * (ranked[:, -1] - ranked[:, -2])]
    asking.run(NAME, asking.attacks.polish, count, rows, threat.epsilon, starts=misses.points)
