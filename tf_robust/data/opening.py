"""From the settings that name a run's data to its training, validation and test images."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tf_robust.data import listing
from tf_robust.data.pool import Pool
from tf_robust.data.sources import Source, load
from tf_robust.data.splits import Splits
from tf_robust.ground.errors import InputError

_MOST_CLASSES = 100_000


@dataclasses.dataclass
class DataSettings:
    """The fields of `Experiment` that decide the splits. docs/configs.md describes each."""

    data: str | Sequence[str] | None = None
    examples: int | None = None
    only_classes: Sequence[int] = ()
    test_data: str | None = None
    image_size: int | None = None
    channels: int | None = None


def open_splits(settings: DataSettings, shape: Sequence[int] | None = None) -> Splits:
    """The training, validation and test images, in `shape` or as the settings ask."""
    if not settings.data:
        raise InputError(
            "This config names no data. Add --data: class folders, an .npz file or a TFDS name."
        )
    side = settings.image_size
    if shape and side not in (None, shape[0]):
        raise InputError(
            f"The model takes images of shape {tuple(shape)}, so --image_size cannot be {side}."
        )
    if shape is None and side and settings.channels:
        shape = (side, side, settings.channels)
    source = _without_test_domain(settings.data, settings.test_data)
    splits = load(source, shape)
    if shape is None and (side or settings.channels):
        height, width, channels = splits.train.image_shape
        splits = load(source, (side or height, side or width, settings.channels or channels))
    train = splits.train
    if settings.test_data:
        test = load(settings.test_data, train.image_shape).for_testing()
        test.require_labels()
        if train.labels is not None:
            test = test.aligned(class_count(splits.train), train.classes)
        splits = dataclasses.replace(splits, test=test)
    splits = dataclasses.replace(splits, train=splits.train.first(settings.examples))
    splits = splits.completed(need_test=train.labels is not None)
    only = settings.only_classes
    return splits.map(lambda pool: pool.only(only)) if only else splits


def _without_test_domain(source: str | Sequence[str], test: str | None) -> Source:
    """Test data that is one folder of `source` is a domain to leave out. The rest are pooled."""
    if (
        not (test and isinstance(source, str))
        or Path(test).resolve().parent != Path(source).resolve()
    ):
        return source
    return listing.other_domains(Path(test).resolve()) or source


def class_count(train: Pool) -> int:
    count = train.class_count
    if not 2 <= count <= _MOST_CLASSES:
        raise InputError(
            f"The labels of {train.name} imply {count:,} classes. A classifier needs 2 to "
            f"{_MOST_CLASSES:,}, numbered from 0."
        )
    present = np.unique(train.require_labels())
    if 2 * len(present) < count:
        raise InputError(
            f"The labels of {train.name} run up to {count - 1}, but take only "
            f"{len(present)} values. Number the classes from 0, and remove unlabelled images."
        )
    return count
