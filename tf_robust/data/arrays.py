"""Reads files of arrays: `.npz`, whole or in parts, and the papers' own layouts."""

import bz2
import math
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy.io

from tf_robust.data import storage
from tf_robust.data.pool import Pool, join, natural_key
from tf_robust.data.splits import Splits
from tf_robust.data.storage import reading as reading
from tf_robust.ground.errors import InputError

_KEYS = (("image", "label"), ("images", "labels"), ("X", "Y"), ("x", "y"), ("X", "y"))


def read_npz(path: Path, budget: int | None = None) -> Splits:
    """`image` and `label`, their common aliases, or Keras's `x_train` to `y_test`."""
    with reading(path), zipfile.ZipFile(path) as archive:
        present = {name.removesuffix(".npy") for name in archive.namelist()}

        def pool(images: str, labels: str) -> Pool:
            def small(key: str) -> np.ndarray | None:
                if key not in present:
                    return None
                member = archive.getinfo(f"{key}.npy")
                return storage.read_array(archive.open(member), member.file_size)

            classes = small("classes")
            return Pool.of(
                storage.open_npz_member(path, images, budget),
                small(labels),
                None if classes is None else classes.astype(str).tolist(),
                str(path),
            )

        if "x_train" in present:
            test = pool("x_test", "y_test") if "x_test" in present else None
            return Splits(pool("x_train", "y_train"), test=test)
        for images, labels in sorted(_KEYS, key=lambda pair: pair[1] not in present):
            if images in present:
                return Splits(pool(images, labels))
    raise InputError(f"{path} needs the arrays `image` and `label`, but has {sorted(present)}.")


def read_npz_parts(paths: Sequence[Path], name: str) -> Pool:
    """Several `.npz` files as one pool. They share one memory budget."""
    budget = storage.IN_MEMORY_BYTES // len(paths)
    ordered = sorted(paths, key=lambda path: natural_key(path.name))
    return join([read_npz(path, budget).train for path in ordered], name)


def read_raw(path: Path) -> Pool:
    """Sehwag et al.'s layout: square RGB images with no header, and `*labels.npy` beside them."""
    label_file = path.with_name(path.stem.removesuffix("images") + "labels.npy")
    if not label_file.exists():
        raise InputError(f"{path} needs its labels beside it, in {label_file.name}.")
    labels = storage.read_npy(label_file)
    size = path.stat().st_size
    side = math.isqrt(size // max(3 * len(labels), 1))
    if side == 0 or size != 3 * side * side * len(labels):
        raise InputError(
            f"{path} is truncated, or does not belong to {label_file.name}: {size:,} bytes are "
            f"not {len(labels):,} square RGB images."
        )
    images = storage.FileRows(path, 0, (len(labels), side, side, 3), np.uint8)
    return Pool.of(images, labels, name=str(path))


def read_mat(path: Path) -> Pool:
    """SVHN and SYN digits: `X` has the example axis last, and a `y` of 10 means 0."""
    with reading(path):
        try:
            content = scipy.io.loadmat(path)
        except (scipy.io.matlab.MatReadError, NotImplementedError) as error:
            raise ValueError(error) from error
        images, labels = np.moveaxis(content["X"], -1, 0), content["y"].ravel()
    return Pool.of(np.ascontiguousarray(images), np.where(labels == 10, 0, labels), name=str(path))


def read_usps(path: Path) -> Pool:
    """USPS as LIBSVM publishes it: bzip2 text, 16×16 values in [-1, 1], labels from 1."""
    with reading(path), bz2.open(path, "rt") as file:
        lines = [line.split() for line in file if line.strip()]
        values = np.zeros((len(lines), 256))
        for row, line in zip(values, lines, strict=True):
            for index, value in (entry.split(":") for entry in line[1:]):
                row.put(int(index) - 1, float(value))
        labels = [int(float(line[0])) - 1 for line in lines]
    images = storage.as_dtype((values.reshape(-1, 16, 16, 1) + 1) / 2, np.uint8)
    return Pool.of(images, labels, name=str(path))
