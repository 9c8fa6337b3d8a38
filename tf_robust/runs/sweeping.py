"""A run of `sweep`: it trains the trials that are left, and tabulates all of them."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tf_robust import data
from tf_robust.ground import files
from tf_robust.ground.errors import InputError
from tf_robust.report.sweep import Summary
from tf_robust.runs import machine, scheduler, weights
from tf_robust.runs.folder import RunFolder
from tf_robust.runs.inputs import open_inputs
from tf_robust.runs.run import Run
from tf_robust.runs.scheduler import Trial
from tf_robust.runs.settings import Experiment

_log = logging.getLogger(__name__)


def run_sweep(
    folder: RunFolder,
    trials: Sequence[tuple[Trial, Experiment]],
    configs: Mapping[str, str],
    jobs: int | None,
) -> Run:
    """Runs the unfinished trials, `jobs` at a time.

    Args:
        configs: A digest of each trial's settings. The grid may grow or shrink, but a trial that
            has begun must stay what it was.
    """
    identity = folder.record.get("identity", {}) | dict(configs)
    with folder.claim("sweep", identity, inputs=[s for _, e in trials for s in e.sources()]):
        _check_inputs(trials)
        waiting = [trial for trial, _ in trials if not trial.finished]
        if done := len(trials) - len(waiting):
            _log.info("%d of %d trials are finished already.", done, len(trials))
        machine.announce(None)
        devices = scheduler.gpus()
        scheduler.run_all(waiting, devices, jobs or len(devices) or 1)
        if waiting:
            _check_inputs(trials)
        summary = Summary.of((trial.name, trial.point, _results(trial)) for trial, _ in trials)
        failures = tuple(
            f"{trial.name} failed. {scheduler.last_words(trial)}"
            for trial in waiting
            if not trial.finished
        )
        summary.write(folder.path, failures)
    _log.info("Report: %s", folder.report)
    if failures:
        _log.warning(
            "%d of %d trials failed, and each has a log.txt in %s. Run the sweep again to retry.",
            *(len(failures), len(trials), folder.trials),
        )
    return Run(folder.path, results=summary, failures=failures)


def as_file(value: Any, folder: RunFolder) -> Any:
    """A path to `value`, which is written if it is in memory, since each trial is a process."""
    if isinstance(value, str | os.PathLike):
        return value
    if not folder.record:
        with folder.claim("sweep", {}):
            pass
    if isinstance(value, keras.Model):
        path = folder.inputs / f"{weights.digest(value, with_layers=True)}.keras"
        with files.atomic(path) as draft:
            value.save(draft)
        return path
    splits = data.load(value)
    if splits.validation or splits.test:
        raise InputError("A sweep takes one set of images in memory, and the test images apart.")
    pool = splits.train
    arrays = {
        "image": pool.images[np.arange(len(pool))],
        "label": pool.labels,
        "classes": pool.classes,
    }
    with files.atomic(path := folder.inputs / f"{pool.digest()}.npz") as draft:
        np.savez(draft, allow_pickle=False, **{k: v for k, v in arrays.items() if v is not None})
    return path


def _results(trial: Trial) -> dict[str, Any] | None:
    if not trial.finished:
        return None
    validation = trial.folder.history().get("validation", {})
    return files.read_json(trial.folder.results) | {"validation": validation}


def _check_inputs(trials: Sequence[tuple[Trial, Experiment]]) -> None:
    """Refuses to put trials on other data, or from another model, into one table."""
    digests: dict[str, tuple[dict[str, Any], list[str]]] = {}
    for trial, experiment in trials:
        if not trial.folder.has_work:
            continue
        key = repr((experiment.inputs_key(), trial.folder.splits_version))
        if key not in digests:
            inputs = open_inputs(experiment, trial.folder)
            digests[key] = inputs.identity(), inputs.test_digests()
        (identity, test), record = digests[key], trial.folder.record
        # A stage's own data follows the run's in this list, and only its trial can check that.
        stages = record["identity"]["training data"][1:]
        identity = identity | {"training data": identity["training data"] + stages}
        trial.folder.check_same("train", identity, None)
        if trial.finished and record.get("test_images", test) != test:
            raise InputError(
                f"{trial.folder.path} was tested on other images. Choose a new --workdir."
            )
