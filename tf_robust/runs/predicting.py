"""Classifies image files."""

import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from tf_robust.data import Pool, folders, listing, storage
from tf_robust.ground import files
from tf_robust.ground.errors import InputError
from tf_robust.network import OpenedModel

_SETTLING_IMAGES = 64

_log = logging.getLogger(__name__)


class Prediction(NamedTuple):
    """The class that a model gives a file, and the probability that it gives that class."""

    file: Path
    class_name: str
    probability: float


def predict(
    model: Any,
    paths: files.PathLike | Sequence[files.PathLike],
    *,
    pixels: str | None = None,
    classes: Any = None,
) -> Iterator[Prediction]:
    """Yields a `Prediction` for each image file. Unreadable files raise an error after the rest.

    Args:
        model: As for `evaluate`, and so are `pixels` and `classes`.
        paths: Image files, or folders that are searched at any depth.
    """
    given = map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths)
    found = [
        p for entry in given for p in (listing.image_files(entry) if entry.is_dir() else [entry])
    ]
    if not found:
        raise InputError("`predict` needs image files, or folders of them.")
    opened = OpenedModel.of(model, pixels, classes)
    shape, failures = opened.image_shape or folders.usual_shape(found), list[str]()

    def readable() -> Iterator[tuple[Path, np.ndarray]]:
        for path, image in zip(
            found, folders.attempt_each(folders.reader(shape), found), strict=True
        ):
            if isinstance(image, InputError):
                failures.append(f"  {image}")
            else:
                yield path, image

    images = readable()
    if first := list(itertools.islice(images, _SETTLING_IMAGES)):
        opened = opened.settled(Pool.of(np.stack([image for _, image in first])))
        _log.info("%s", opened.convention)
        for warning in opened.convention.warnings:
            _log.warning("%s", warning)
        classifier, images = opened.classifier(shape), itertools.chain(first, images)
        names = opened.classes or [str(index) for index in range(classifier.class_count)]
        while batch := list(itertools.islice(images, classifier.batch_size)):
            floats = storage.as_dtype(np.stack([image for _, image in batch]), np.float32)
            answers = scipy.special.softmax(classifier.logits(floats), 1)
            for (path, _), answer in zip(batch, answers, strict=True):
                yield Prediction(path, names[answer.argmax()], float(answer.max()))
    if failures:
        raise InputError(
            "\n".join([f"{len(failures)} of {len(found)} files cannot be read.", *failures])
        )
