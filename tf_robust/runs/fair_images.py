"""Finds the images on which it is fair to score some models: those that none has trained on."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_robust import data
from tf_robust.data import Pool, Seen, folders
from tf_robust.data.opening import DataSettings, open_splits
from tf_robust.ground.errors import InputError
from tf_robust.network import OpenedModel
from tf_robust.runs.folder import RunFolder
from tf_robust.runs.settings import IN_MEMORY, paths_in

_log = logging.getLogger(__name__)


def for_models(
    models: Sequence[Any],
    opened: Sequence[OpenedModel],
    source: Any,
    columns: Mapping[str, str] | None,
) -> tuple[list[Pool], int]:
    """The same images at each model's size, and the number that were left out."""
    if not models:
        raise InputError("The list of models is empty.")
    runs, shapes = list(map(RunFolder.of_model, models)), [each.image_shape for each in opened]
    # The last run chooses the images, or else the largest model, so that none is enlarged.
    lead = max(
        range(len(runs)), key=lambda n: (bool(runs[n]), n if runs[n] else np.prod(shapes[n] or 0))
    )
    pool, left_out = _test_images(runs[lead], source, shapes[lead], columns)
    pools, leaked = [_resized(pool, shape) for shape in shapes], np.zeros(len(pool), bool)
    for number, run in enumerate(runs):
        if number != lead and run and (seen := run.seen()):
            leaked |= seen.contains(pools[number])
    if leaked.all():
        raise InputError(
            f"The models have trained on every image of {pool.name}. Give other --data."
        )
    if leaked.any():
        pools = [each.select(np.flatnonzero(~leaked)) for each in pools]
    return pools, left_out + int(leaked.sum())


def for_fitting(
    run: RunFolder | None, source: Any, shape: Sequence[int], columns: Mapping[str, str] | None
) -> Pool | None:
    """The training images that go with the test images of `for_models`, if there are any."""
    if isinstance(source, list) and len(source) == 1:
        (source,) = source
    if run and (source is None or paths_in(source) == run.record["data"]["data"] != IN_MEMORY):
        return open_splits(
            DataSettings(**run.record["data"]), shape, version=run.splits_version
        ).train
    if not isinstance(source, str | os.PathLike | list | data.Splits):
        return None
    splits = data.load(source, shape, columns=columns)
    return None if splits.for_testing() is splits.train else splits.train


def _resized(pool: Pool, shape: tuple[int, ...] | None) -> Pool:
    if shape in (None, pool.image_shape) or pool.paths is None or not Path(pool.paths[0]).is_file():
        return data.conform(pool, shape)
    # Reading the files again gives each model the pixels that it would be served.
    assert shape is not None
    images = folders.attempt_each(folders.reader(shape), list(map(Path, pool.paths)))
    return dataclasses.replace(pool, images=np.stack(list(images)))  # type: ignore[arg-type]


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
    splits = open_splits(DataSettings(**settings), shape, version=run.splits_version)
    if Pool(splits.train.images).digest() != run.record["train_images"]:
        return None
    _log.info("Using the test images that the run held out.")
    return splits.for_testing(), splits.left_out
