"""Reads IDX files, the format in which MNIST and its relatives are published."""

import gzip
import math
import re
from pathlib import Path

import numpy as np

from tf_robust.data import listing, storage
from tf_robust.data.pool import Pool
from tf_robust.data.request import Request
from tf_robust.ground.errors import InputError

_IMAGES = re.compile(r"(.*)images[-.]idx3-ubyte(\.gz)?")
_UNSIGNED_BYTES = b"\0\0\x08"


def is_idx(path: Path) -> bool:
    """Whether `path` is named as a file of IDX images is."""
    return bool(_IMAGES.fullmatch(path.name)) and path.is_file()


def read_folder(folder: Path, request: Request) -> dict[str, Pool]:
    """The splits of a folder of IDX files. A file may be there both packed and unpacked."""
    found: dict[str, Path] = {}
    for path in filter(is_idx, listing.entries(folder)):
        split = "test" if "t10k" in path.name else listing.split_in(path.name) or "train"
        if _prefix(found.setdefault(split, path)) != _prefix(path):
            raise InputError(
                f"{folder} holds several datasets, such as {found[split].name} and {path.name}. "
                "Give the files of images that you want as --data and --test_data."
            )
    return {split: read_file(found[split]) for split in request.wanted(found)}


def read_file(path: Path) -> Pool:
    """A file of images, with the labels of the `labels-idx1-ubyte` file beside it."""
    names = [f"{_prefix(path)}labels{mark}idx1-ubyte{end}" for end in ("", ".gz") for mark in "-."]
    labels = next(filter(Path.is_file, map(path.with_name, names)), None)
    if labels is None:
        raise InputError(f"{path} needs its labels beside it, in {names[0]}.")
    return Pool.of(_array(path), _array(labels), name=str(path))


def _prefix(path: Path) -> str:
    return _IMAGES.sub(r"\1", path.name)


def _array(path: Path) -> np.ndarray:
    with storage.reading(path):
        content = path.read_bytes()
        content = gzip.decompress(content) if path.suffix == ".gz" else content
        if len(content) < 4 or not content.startswith(_UNSIGNED_BYTES):
            raise ValueError("it does not start as an IDX file of bytes does.")
        shape = np.frombuffer(content, ">u4", content[3], 4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
        if len(values) != math.prod(shape):
            raise ValueError(f"its header promises the shape {shape}, but {len(values):,} follow.")
        return values.reshape(shape)
