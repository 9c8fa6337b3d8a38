"""`evaluate`, the way in to this package."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_robust import data
from tf_robust.data.pool import Pool
from tf_robust.evaluation import cautions, corrupted, transfer
from tf_robust.evaluation.results import Results, ThreatResult
from tf_robust.evaluation.suite_run import Progress, SuiteRun, check_suite
from tf_robust.ground import files
from tf_robust.ground.errors import InputError
from tf_robust.network import Classifier, OpenedModel
from tf_robust.threats import Threat


def evaluate(
    model: Any,
    images: Any,
    labels: Any = None,
    threats: Threat | Sequence[Threat] = (),
    *,
    suite: str = "standard",
    pixels: str | None = None,
    limit: int | None = None,
    shifts: Mapping[str, Any] | None = None,
    corruptions: bool | files.PathLike = False,
    sources: Sequence[Any] = (),
    distances: bool | int = False,
    keep_adversarial: bool = False,
    seed: int = 0,
    progress_folder: files.PathLike | None = None,
    on_progress: Progress = lambda doing, share: None,
) -> Results:
    """Measures a classifier's clean accuracy, and what is left of it under attacks and shifts.

    Args:
        model: A Keras model, a `.keras` file, a run folder, or a SavedModel with a float signature.
        images: An array, a `tf.data.Dataset` with labels, or anything that `--data` takes.
        labels: Class indices, for an array of images.
        threats: One threat or several, in any norms.
        suite: "standard" is AutoAttack. "fast" is as strong in a fraction of the time.
            "pgd" is PGD-20, only for comparing with papers.
        pixels: What the model expects, as `--pixels` takes it. By default it is found out, and
            `Results.convention` says how.
        limit: Use only so many images of each dataset: the first, or a sample of every class if
            the dataset is sorted by class.
        shifts: Other labelled datasets by name, each given as `images` is or as a pair of arrays.
        corruptions: True corrupts the images in 15 ways. A folder is read as CIFAR-10-C.
        sources: Models to craft black-box examples on.
        distances: Find the smallest adversarial distance of all images, or of a sample of so many.
        keep_adversarial: Return the adversarial examples too.
        progress_folder: Where to keep progress, so that the same call resumes if interrupted.
    """
    if isinstance(labels, Threat):
        raise InputError(
            "Name the threat when the images carry their labels: threats=Linf(8 / 255)."
        )
    threats = list(dict.fromkeys([threats] if isinstance(threats, Threat) else threats))
    check_suite(suite)
    opened, pool = open_both(model, images, labels, pixels, limit)
    classifier = opened.classifier(pool.image_shape)
    shifted = {
        name: opened.aligned(_open(source, None, pool.image_shape, limit))
        for name, source in (shifts or {}).items()
    }
    for threat in threats:
        threat.check_fits(pool.image_shape)
    crafting = {s.name: s.prepare(classifier) for s in map(transfer.Surrogate.of, sources)}
    corrupted_sets = corrupted.open_sets(corruptions, pool, limit, seed)

    logits = classifier.logits_of(pool)
    results = Results(
        opened.name,
        pool.name,
        list(pool.classes or map(str, range(classifier.class_count))),
        pool.require_labels(),
        logits.argmax(1),
        shifts={name: _hits(classifier, other) for name, other in shifted.items()},
        warnings=list(opened.convention.warnings),
        paths=pool.paths,
        convention=opened.convention.to_dict(),
        notes=[str(opened.convention)],
    )
    results.warnings.extend(cautions.about_data(results, opened.convention))
    for done, (source, kind, severities) in enumerate(corrupted_sets):
        on_progress(f"corruption: {kind}", done / len(corrupted_sets))
        accuracies = [float(_hits(classifier, make()).mean()) for make in severities]
        results.corruptions.setdefault(source, {})[kind] = accuracies
    results.warnings.extend(corrupted.missing_types(results.corruptions))
    if not threats:
        return results

    results.warnings.extend(cautions.about_model(classifier, suite))
    count = len(pool) if distances is True else int(distances)
    sample = pool.sample_rows(count) if count else np.zeros(0, int)
    folder = Path(progress_folder) if progress_folder else None
    run = SuiteRun(
        classifier, pool, logits, suite, seed, crafting, sample, keep_adversarial, folder
    )
    return _attacked(results, run, threats, on_progress)


def open_both(
    model: Any, images: Any, labels: Any, pixels: str | None, limit: int | None = None
) -> tuple[OpenedModel, Pool]:
    """The model with its conventions settled, and the images in its size and its class order."""
    opened = OpenedModel.of(model, pixels)
    pool = _open(images, labels, opened.image_shape, limit)
    opened = opened.settled(pool)
    return opened, opened.aligned(pool)


def _attacked(
    results: Results, run: SuiteRun, threats: list[Threat], on_progress: Progress
) -> Results:
    norms = list(dict.fromkeys(threat.norm for threat in threats))
    outcomes: dict[Threat, ThreatResult] = {}
    for done, norm in enumerate(norms):

        def tell(doing: str, share: float, done: int = done) -> None:
            on_progress(doing, (done + share) / len(norms))

        found, nearest = run.run([threat for threat in threats if threat.norm == norm], tell)
        outcomes |= {result.threat: result for result in found}
        if len(nearest):
            results.distances[norm] = nearest
    ordered = [outcomes[threat] for threat in threats]
    warnings = (warning for result in ordered for warning in cautions.about_attacks(result))
    results.warnings.extend(dict.fromkeys(warnings))
    results.notes.extend(note for result in ordered for note in cautions.about_examples(result))
    return dataclasses.replace(results, threats=ordered, distance_rows=run.distance_rows)


def _open(source: Any, labels: Any, shape: tuple[int, ...] | None, limit: int | None) -> Pool:
    if isinstance(source, str | os.PathLike):
        pool = data.load(source, shape).for_testing()
    else:
        pool = data.as_pool(source, labels)
    pool.require_labels()
    return data.conform(pool.first(limit), shape)


def _hits(classifier: Classifier, pool: Pool) -> np.ndarray:
    return np.asarray(classifier.logits_of(pool).argmax(1) == pool.labels)
