"""`attack`, for those who want adversarial images and not a report."""

from typing import Any

import numpy as np

from tf_robust.data.pool import Pool
from tf_robust.evaluation import examples, measure, rounds
from tf_robust.evaluation.driver import AttackSet, Driver
from tf_robust.evaluation.ledger import Ledger
from tf_robust.evaluation.suite_run import SuiteRun, audits_of, blocks
from tf_robust.ground.errors import InputError
from tf_robust.network import Classifier
from tf_robust.threats import Ball, Threat


def attack(
    model: Any,
    images: Any,
    labels: Any,
    threat: Threat,
    targets: Any = None,
    *,
    pixels: str | None = None,
    seed: int = 0,
) -> np.ndarray:
    """Returns an adversarial version of each image, as float32 in [0, 1] at the model's size.

    It runs the attacks of the fast suite. An image that withstands them comes back unchanged. The
    others lie as deep in the wrong class as `threat` allows, and are multiples of 1/255 whenever
    they still fool the model in that form, so that they can be saved as 8-bit files.

    Args:
        model: Anything that `evaluate` takes.
        images: An array of uint8 or of floats in [0, 1], or anything else that `evaluate` takes.
        labels: The true class indices, or None for images that carry their labels.
        threat: How far an image may move, such as `Linf(8 / 255)` or `Patch(0.05)`.
        targets: The index of the output that the model should choose instead, for each image or
            one for all. By default any wrong answer will do.
        pixels: What the model expects, as for `evaluate`.
    """
    if not isinstance(threat, Threat):
        raise InputError(f"attack needs one threat, such as Linf(8 / 255), not {threat!r}.")
    opened, pool = measure.open_both(model, images, labels, pixels)
    classifier = opened.classifier(pool.image_shape)
    threat.check_fits(pool.image_shape)
    logits = classifier.logits_of(pool)
    if targets is not None:
        if not isinstance(threat, Ball):
            raise InputError(f"targets need a norm ball. Leave them out for {threat}.")
        return _toward(classifier, pool, logits, _checked(targets, *logits.shape), threat, seed)
    suite = SuiteRun(classifier, pool, logits, "fast", seed, keep_adversarial=True)
    suite.has_gradients, suite.fits_stickers = opened.has_gradients, False
    (result,), _ = suite.run([threat], lambda doing, share: None)
    return np.asarray(result.adversarial)


def _checked(targets: Any, count: int, classes: int) -> np.ndarray:
    targets = np.asarray(targets)
    if targets.shape not in ((), (count,)) or not np.issubdtype(targets.dtype, np.integer):
        raise InputError(
            f"targets must be one class index, or one for each of the {count} images, not "
            f"{targets.dtype} values of shape {targets.shape}."
        )
    if targets.min() < 0 or targets.max() >= classes:
        raise InputError(
            f"The model has {classes} classes, so targets lie from 0 to {classes - 1}."
        )
    return np.broadcast_to(targets, count).astype(np.int32)


def _toward(
    classifier: Classifier,
    pool: Pool,
    logits: np.ndarray,
    targets: np.ndarray,
    threat: Ball,
    seed: int,
) -> np.ndarray:
    audit = audits_of(classifier, pool, [threat])[threat]
    attacks, parts = AttackSet(classifier, threat, toward=True), []
    for rows in blocks(pool):
        images, answers = pool.floats(rows), logits[rows].argmax(1)
        ledger = Ledger(classifier, [threat], images, targets[rows], answers, toward=True)
        driver = Driver(ledger, attacks, logits[rows], int(rows[0]), seed)
        for guide in audit.guides:
            for number, (_, _, steps, course, resumes) in enumerate(rounds.along(guide)):
                if course and not resumes:
                    search, left = attacks.annealed(guide).on(course), ledger.survivors(threat)
                    driver.run(rounds.NAME, search, steps, left, threat.epsilon, restart=number)
        parts.append(examples.deepened(driver, threat, audit.guides)[0])
    return np.concatenate(parts)
