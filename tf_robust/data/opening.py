"""From the settings that name a run's data to its training, validation and test images."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tf_robust.data import listing, sources
from tf_robust.data.pool import Pool
from tf_robust.data.request import SPLITS_VERSION as SPLITS_VERSION
from tf_robust.data.request import Request
from tf_robust.data.sources import Source
from tf_robust.data.splits import Splits
from tf_robust.ground.errors import InputError

_MOST_CLASSES = 100_000


@dataclasses.dataclass
class DataSettings:
    """The fields of `Experiment` that decide the splits. docs/configs.md describes each."""

    data: Source | None = None
    examples: int | None = None
    only_classes: Sequence[int] = ()
    test_data: Source | None = None
    image_size: int | None = None
    channels: int | None = None
    columns: Mapping[str, str] | None = None


def open_splits(
    settings: DataSettings, shape: Sequence[int] | None = None, *, version: int = SPLITS_VERSION
) -> Splits:
    """The training, validation and test images, in `shape` or as the settings ask.

    Args:
        version: The `SPLITS_VERSION` that a run recorded, to get the very splits that it had.
    """
    return complete(supplied_splits(settings, shape, Request(version=version)), settings, version)


def supplied_splits(
    settings: DataSettings, shape: Sequence[int] | None, request: Request
) -> Splits:
    """The splits that the data itself has, before any is held out or cleared of copies."""
    if not _is_given(settings.data):
        raise InputError(
            "This config names no data. Add --data: class folders, a table of labels, an .npz "
            "file or a TFDS name."
        )
    side, has_test = settings.image_size, _is_given(settings.test_data)
    if shape and side not in (None, shape[0]):
        raise InputError(
            f"The model takes images of shape {tuple(shape)}, so --image_size cannot be {side}."
        )
    request = dataclasses.replace(
        request,
        shape=shape or (side, side, settings.channels),
        columns=settings.columns or {},
        without_test=has_test,
    )
    splits = sources.read(_without_test_domain(settings.data, settings.test_data), request)
    if not has_test:
        return splits
    train = splits.train
    request = dataclasses.replace(request, shape=train.image_shape, for_testing=True)
    test = sources.read(settings.test_data, request).for_testing()
    test.require_labels()
    if train.labels is not None:
        test = test.aligned(class_count(train), train.classes)
    return dataclasses.replace(splits, test=test)


def complete(splits: Splits, settings: DataSettings, version: int = SPLITS_VERSION) -> Splits:
    """The `supplied_splits`, cut down as the settings ask and with the missing ones held out."""
    train = (splits.train.first if version > 1 else splits.train.head)(settings.examples)
    return dataclasses.replace(splits, train=train).completed(
        need_test=train.labels is not None, only=settings.only_classes, version=version
    )


def _is_given(source: Source | None) -> bool:
    return bool(source) if isinstance(source, str | list | tuple) else source is not None


def _without_test_domain(source: Source, test: Source | None) -> Source:
    """Test data that is one folder of `source` is a domain to leave out. The rest are pooled."""
    if not (sources.is_name(source) and sources.is_name(test) and test):
        return source
    domain = Path(str(test)).resolve()
    if domain.parent != Path(str(source)).resolve() or not domain.is_dir():
        return source
    return listing.other_domains(domain) or source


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
