"""`evaluate` for any model, which a run folder tells its threat and its test images."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tf_robust import data, evaluation, report
from tf_robust.data import Pool, Seen
from tf_robust.data.opening import DataSettings, open_splits
from tf_robust.evaluation import Results, Surrogate
from tf_robust.evaluation.suite_run import Progress, check_suite
from tf_robust.ground import files
from tf_robust.ground.errors import InputError, naming_arguments
from tf_robust.network import OpenedModel, stored
from tf_robust.runs.folder import RunFolder
from tf_robust.runs.inputs import splits_version
from tf_robust.runs.settings import IN_MEMORY, paths_in
from tf_robust.runtime import cluster
from tf_robust.threats import Linf, Threat, parse

CURVE_IMAGES = 200
"""How many images the report's curve of accuracy against ε rests on, unless all are asked for."""

_log = logging.getLogger(__name__)


@naming_arguments({"data": "images", "shift": "shifts", "source": "sources"})
def evaluate(
    model: Any,
    images: Any = None,
    labels: Any = None,
    threats: Threat | Sequence[Threat] | None = None,
    *,
    suite: str = "standard",
    pixels: str | None = None,
    classes: Any = None,
    columns: Mapping[str, str] | None = None,
    limit: int | None = None,
    shifts: Mapping[str, Any] | None = None,
    corruptions: bool | files.PathLike = False,
    sources: Sequence[Any] = (),
    distances: bool | int = False,
    keep_adversarial: bool = False,
    seed: int = 0,
    workdir: files.PathLike | None = None,
    progress_folder: files.PathLike | None = None,
    on_progress: Progress = lambda doing, share: None,
) -> Results:
    """Measures a classifier's clean accuracy, and what is left of it under attacks and shifts.

    Args:
        model: A Keras model, a model file, a SavedModel, or a `Run` or its folder.
        images: An array, a `tf.data.Dataset` with labels, or anything that `load` reads. A run is
            never scored on images that it trained on, and by default on those that it held out.
        labels: Class indices, for an array of images.
        threats: One threat or several, in any norms. By default a run's own, and otherwise none.
        suite: "standard" is AutoAttack. "fast" is as strong in a fraction of the time. "pgd" is
            PGD-20, which is only for comparing with papers.
        pixels: What the model expects, such as "0-255" or "signed". By default this is measured.
        classes: The names of its outputs in order, or a file of them.
        columns: For labels in a table, the column that has each role, as in {"label": "breed"}.
        limit: Use only so many images of each dataset.
        shifts: Other labelled datasets by name, each given as `images` is or as a pair of arrays.
        corruptions: True corrupts the images in 15 ways. A folder is read as CIFAR-10-C.
        sources: Other models on which black-box examples are made.
        distances: Find the smallest adversarial distance of all images, or of so many.
        keep_adversarial: Return the adversarial examples too.
        workdir: A folder for the report. The same call on the same folder resumes.
        progress_folder: Where to keep progress for resuming, if there is no `workdir`.
        on_progress: Is told what is running, and the share of the work that is done.
    """
    if isinstance(labels, Threat):
        raise InputError(
            "Name the threat when the images carry their labels: threats=Linf(8 / 255)."
        )
    check_suite(suite)
    run, opened = RunFolder.of_model(model), OpenedModel.of(model, pixels, classes)
    if threats is None:
        threats = _threats_of(run)
    source = images if labels is None else (images, labels)
    pool, left_out = _test_images(run, source, opened.image_shape, columns)
    opened = opened.settled(pool)
    threats = [threats] if isinstance(threats, Threat) else list(threats)
    settings = {"suite": suite, "limit": limit, "corruptions": paths_in(corruptions), "seed": seed}

    def measure(progress: files.PathLike | None) -> Results:
        results = evaluation.evaluate(
            opened,
            pool,
            threats=threats,
            shifts=shifts,
            sources=sources,
            distances=distances,
            keep_adversarial=keep_adversarial,
            progress_folder=progress,
            on_progress=on_progress,
            **settings,
        )
        return with_left_out(results, left_out)

    if workdir is None:
        return measure(progress_folder)
    folder = RunFolder(workdir)
    identity = {
        "model": [opened.classifier(pool.image_shape).digest(), opened.convention.pixels],
        "data": pool.digest(),
        "threat": list(map(str, threats)),
        **settings,
    }
    inputs = [*(source if isinstance(source, list) else [source]), *(shifts or {}).values()]
    with folder.claim("evaluate", identity, inputs=inputs):
        results = measure(folder.progress())
        if cluster.is_chief():
            report.write_report(results, workdir, histories=run.history()["stages"] if run else {})
            folder.forget_progress()
            _log.info("Report: %s", folder.report)
    return results


def with_left_out(results: Results, count: int) -> Results:
    """`results`, saying that `count` test images were dropped because the model trained on them."""
    note = f"{count:,} test images were left out, because the model trained on them or on copies."
    return dataclasses.replace(results, left_out=count, notes=[*results.notes, *[note][:count]])


def chosen_threats(
    norms: Sequence[str] | None, radii: Sequence[Any] | None, model: Any
) -> list[Threat]:
    """What the norms and radii ask for, completed from the run of `model` or from the defaults."""
    known = _threats_of(RunFolder.of_model(model))
    whose = "the run's" if known else "the default"
    known = known or [Linf(8 / 255)]
    if not radii:
        if norms and {threat.norm for threat in known} != {norm.lower() for norm in norms}:
            raise InputError(
                f"--norm={norms[-1]} needs an --epsilon, such as 0.5 for l2 or 12 for l1."
            )
        _log.info("Evaluating at %s, %s threat.", ", ".join(map(str, known)), whose)
        return known
    if not norms:
        norms = [known[0].norm]
        _log.info("Evaluating in %s, %s norm.", norms[0], whose)
    if len(norms) not in (1, len(radii)):
        raise InputError(
            f"Give one --norm, or one for each --epsilon: not {len(norms)} for {len(radii)}."
        )
    return list(map(parse, list(norms) * len(radii), radii))


def instance_surrogate(run: files.PathLike) -> Surrogate:
    """Black-box examples from the instance-wise attack on a RoCL run's encoder and projector."""
    if not (path := RunFolder(run).embedder).exists():
        raise InputError(
            f"{run} has no {path.name}, so it is not a run of contrastive pretraining."
        )
    return Surrogate.instance_wise(stored.load(path).model, f"{run} (instance-wise)")


def _threats_of(run: RunFolder | None) -> list[Threat]:
    return [parse(*pair) for pair in run.record["threats"]] if run else []


def _test_images(
    run: RunFolder | None,
    source: Any,
    shape: Sequence[int] | None,
    columns: Mapping[str, str] | None,
) -> tuple[Pool, int]:
    """The images to score, and the number that were left out because the run trained on them."""
    if isinstance(source, list) and len(source) == 1 and isinstance(source[0], str | os.PathLike):
        (source,) = source
    if run is None:
        if source is None:
            raise InputError("`evaluate` needs --data, unless --model is a run folder.")
        return data.load(source, shape, columns=columns, for_testing=True).for_testing(), 0
    settings, seen = run.record["data"], run.seen() or Seen.nothing()
    if source is None or paths_in(source) == settings["data"] != IN_MEMORY:
        if IN_MEMORY in (settings["data"], settings["test_data"]):
            raise InputError(f"{run.path} was given its data in memory, so this needs --data.")
        if (found := _held_out(run, settings, shape)) is None:
            raise InputError(
                f"The data has changed since {run.path} trained on it, so the images that it held "
                "out cannot be told apart. Give --data that it has never seen."
            )
    else:
        pool = data.load(source, shape, columns=columns, for_testing=True).for_testing()
        found = pool, 0
        # A copy of the run's whole data holds its validation images too, which are no fair test.
        if settings["test_data"] is None and seen.contains(pool).mean() > 0.5:
            found = _held_out(run, {**settings, "data": source}, shape) or found
    pool, count = seen.leave_out(found[0])
    return pool, found[1] + count


def _held_out(
    run: RunFolder, settings: Mapping[str, Any], shape: Sequence[int] | None
) -> tuple[Pool, int] | None:
    """The run's test images, if `settings` give the very training images that it had."""
    splits = open_splits(DataSettings(**settings), shape, version=splits_version(run))
    if Pool(splits.train.images).digest() != run.record["train_images"]:
        return None
    _log.info("Using the test images that the run held out.")
    return splits.for_testing(), splits.left_out
