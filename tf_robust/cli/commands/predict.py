"""`tf-robust predict`: classifies image files."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import scipy.special

from tf_robust.cli import bindings
from tf_robust.data import folders, listing, storage
from tf_robust.ground import files
from tf_robust.ground.errors import InputError
from tf_robust.network import OpenedModel


def run(options: SimpleNamespace) -> None:
    given = [Path(path) for path in options.paths]
    paths = [
        path
        for entry in given
        for path in (listing.image_files(entry) if entry.is_dir() else [entry])
    ]
    if not paths:
        raise InputError("`predict` needs image files, or folders of them, after its flags.")
    bindings.Bindings([], options.gin_param or [], {}).operative()
    opened = OpenedModel.of(options.model, options.pixels)
    classifier = opened.classifier(opened.image_shape or folders.usual_shape(paths))
    names = opened.classes or [str(index) for index in range(classifier.class_count)]

    read = zip(
        paths, folders.attempt_each(folders.reader(classifier.image_shape), paths), strict=True
    )
    failures = []
    print(files.as_csv([("file", "class", "probability")]), end="")
    while batch := list(itertools.islice(read, classifier.batch_size)):
        failures += [f"  {image}" for _, image in batch if isinstance(image, InputError)]
        if good := [(path, image) for path, image in batch if isinstance(image, np.ndarray)]:
            images = storage.as_dtype(np.stack([image for _, image in good]), np.float32)
            answers = scipy.special.softmax(classifier.logits(images), 1)
            rows = [
                (listing.readable(str(path)), names[answer.argmax()], f"{answer.max():.4f}")
                for (path, _), answer in zip(good, answers, strict=True)
            ]
            print(files.as_csv(rows), end="")
    if failures:
        raise InputError(
            "\n".join([f"{len(failures)} of {len(paths)} files cannot be read.", *failures])
        )
