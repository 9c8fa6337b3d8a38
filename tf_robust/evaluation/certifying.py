"""Randomised smoothing (Cohen et al. 2019): proves an ℓ2 radius for each image, and attacks it."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from tf_robust.data.pool import Pool
from tf_robust.evaluation import cautions, measure
from tf_robust.evaluation.certificate import Certificate
from tf_robust.evaluation.journal import Saved
from tf_robust.evaluation.results import Results
from tf_robust.evaluation.sequential import Looks
from tf_robust.evaluation.suite_run import Progress, audits_of
from tf_robust.evaluation.votes import Voter, VotingLedger
from tf_robust.ground import files
from tf_robust.network.gradients import Estimated, Gradient
from tf_robust.threats import L2

ABSTAINS = -1

_CHOOSING_DRAWS = 100
_BLOCK_VALUES = 1 << 16
"""A block of images has about so many values, so that an interruption loses little."""


def certify(
    model: Any,
    images: Any,
    looks: Looks,
    *,
    attack: bool = True,
    limit: int | None = None,
    seed: int = 0,
    progress_folder: files.PathLike | None = None,
    on_progress: Progress = lambda doing, share: None,
) -> Results:
    """Does the measuring of `tf_robust.certify`, which describes the arguments."""
    opened, pool = measure.open_both(model, images, None, None, limit)
    classifier, count = opened.classifier(pool.image_shape), len(pool)
    classifier.logits_of(pool.head(8))  # This refuses a model that returns NaN.
    voter, guide = Voter(classifier, looks.sigma, seed), None
    balls = [L2(radius) for radius in looks.radii]
    if attack and opened.has_gradients:
        guides = audits_of(classifier, pool, balls[:1])[balls[0]].guides
        guide = next((each for each in guides if not isinstance(each, Estimated)), None)

    saved = Saved(None, None)
    if progress_folder:
        identity = (classifier.digest(), pool.digest(), looks, seed, guide)
        saved = Saved(Path(progress_folder), identity)
    found = saved.load() or {
        "prediction": np.full(count, ABSTAINS),
        "radius": np.zeros(count),
        "draws": np.zeros(count, int),
        "broken_at": np.full(count, np.inf),
    }
    for rows in pool.chunks(max(_BLOCK_VALUES // int(np.prod(pool.image_shape)), 1)):
        if not found["draws"][rows].all():
            on_progress(f"image {rows[0] + 1:,} of {count:,}", rows[0] / count)
            proved = _proved(voter, looks, pool, rows)
            if guide:
                proved["broken_at"] = _broken_at(voter, looks, guide, pool, rows, proved["radius"])
            for name, values in proved.items():
                found[name][rows] = values
            if saved.is_due:
                saved.write(found)
    saved.write(found)

    broken_at = found["broken_at"] if guide else None
    certificate = Certificate(looks, found["radius"], found["draws"], broken_at)
    results = measure.described(opened, pool, found["prediction"])
    results = dataclasses.replace(results, certificate=certificate)
    results.warnings.extend(cautions.about_data(results, opened.convention))
    results.notes.append(
        f"The smoothed classifier abstains on {np.sum(results.predictions == ABSTAINS):,} images, "
        f"which count as wrong. An image took {certificate.draws.mean():,.0f} draws on average."
    )
    if attack and not guide:
        results.notes.append("The model has no gradient to follow, so it was not attacked.")
    return results


def _proved(voter: Voter, looks: Looks, pool: Pool, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Some draws choose each image's class, and others are then counted look by look."""
    images, labels = pool.floats(rows), pool.require_labels()[rows]
    chosen = voter.votes(images, rows, 0, _CHOOSING_DRAWS).argmax(1)
    hits, draws, radius = np.zeros(len(rows), int), np.zeros(len(rows), int), np.zeros(len(rows))
    going = np.arange(len(rows))
    for look, (before, count) in enumerate(zip([0, *looks.counts], looks.counts, strict=False)):
        votes = voter.votes(images[going], rows[going], look + 1, count - before)
        hits[going] += votes[np.arange(len(going)), chosen[going]]
        draws[going] = count
        radius[going] = np.maximum(radius[going], looks.radius(hits[going], look))
        # No number of draws earns a wrong answer any radius.
        going = going[looks.goes_on(hits[going], look, radius[going]) & (chosen == labels)[going]]
        if not len(going):
            break
    return {
        "prediction": np.where(radius > 0, chosen, ABSTAINS),
        "radius": radius * (chosen == labels),
        "draws": draws,
    }


def _broken_at(
    voter: Voter, looks: Looks, guide: Gradient, pool: Pool, rows: np.ndarray, proved: np.ndarray
) -> np.ndarray:
    """Attacks each image at each radius beyond the one that is `proved`, until it falls."""
    images, labels = pool.floats(rows), pool.require_labels()[rows]
    balls = [L2(radius) for radius in looks.radii]
    ledger = VotingLedger(voter, balls, images, labels, rows, looks.alpha)
    if len(doubtful := np.flatnonzero(proved == 0)):
        ledger.submit(doubtful, images[doubtful], "")
    for ball in balls:
        left = ledger.survivors(ball)
        if len(left := left[proved[left] < ball.epsilon]):
            ledger.submit(
                left, voter.attacked(images[left], labels[left], rows[left], ball, guide), ""
            )
    return ledger.distance
