"""Classifies image files."""

import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from tf_robust.augment.voting import AT_ONCE, Vote
from tf_robust.data import Pool, folders, listing, storage
from tf_robust.ground import files
from tf_robust.ground.errors import InputError
from tf_robust.network import OpenedModel
from tf_robust.runs.folder import RunFolder
from tf_robust.runtime import parallel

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

    A run that was trained for smoothing answers by its vote, with an empty name if that abstains.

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
    opened, run = OpenedModel.of(model, pixels, classes), RunFolder.of_model(model)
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
        vote = Vote(run.sigma) if run and run.sigma else None
        voting = parallel.Compiled(lambda x: vote and vote(classifier.frozen(), x))
        size = max(classifier.batch_size // (AT_ONCE if vote else 1), 1)
        while batch := list(itertools.islice(images, size)):
            floats = storage.as_dtype(np.stack([image for _, image in batch]), np.float32)
            if vote:
                answers, abstains = voting(floats)
            else:
                answers = scipy.special.softmax(classifier.logits(floats), 1)
                abstains = np.zeros(len(batch), bool)
            for (path, _), answer, silent in zip(batch, answers, abstains, strict=True):
                yield Prediction(
                    path, "" if silent else names[answer.argmax()], float(answer.max())
                )
    if failures:
        raise InputError(
            "\n".join([f"{len(failures)} of {len(found)} files cannot be read.", *failures])
        )
