"""Reads folders of image files. Each is decoded once, into the cache."""

import collections
import dataclasses
import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import TypeVar

import numpy as np
import tensorflow as tf

from tf_robust.data import convert, decode, listing, storage
from tf_robust.data.pool import Pool, sorted_names
from tf_robust.data.request import Request
from tf_robust.ground.errors import InputError

T = TypeVar("T")

_LONGEST_DEFAULT_SIDE = 224
_FILES_AT_ONCE = 256
_NAMED_IN_ERRORS = 10
_SECONDS_WORTH_A_THREAD = 5e-4
"""On quicker files, threads spend longer passing Python's lock around than they save."""


def read_folder(folder: Path, request: Request) -> dict[str, Pool]:
    """Class folders, with or without splits, or a flat folder of unlabelled images."""
    listings = listing.list_splits(folder)
    names = {name for part in listings.values() for name in part.names or ()}
    if "train" in listings and (unknown := names - set(listings["train"].names or names)):
        raise InputError(f"The classes {sorted(unknown)} of {folder} have no training images.")
    classes = sorted_names(names)
    wanted = request.wanted(listings)
    sized = wanted if request.for_testing else listings
    paths = [path for split in sized for path in listings[split].paths]
    shape = request.shape_for((0, 0, 0) if all(request.shape) else usual_shape(paths))
    return {split: _pool(listings[split], classes, shape, str(folder)) for split in wanted}


def reader(shape: Sequence[int]) -> Callable[[Path], np.ndarray]:
    """A function from a file to its image, resized to `shape`."""

    # As one graph, the resizing holds Python's lock less, which the other threads need.
    resize = tf.function(lambda pixels: convert.fit_to(pixels, shape), autograph=False)
    resize = resize.get_concrete_function(tf.TensorSpec((None, None, 3), tf.uint8))

    def read(path: Path) -> np.ndarray:
        pixels = decode.decode(path)
        return pixels if pixels.shape == tuple(shape) else resize(tf.constant(pixels)).numpy()

    return read


def usual_shape(paths: Sequence[Path]) -> tuple[int, int, int]:
    """The commonest size, shrunk to at most 224 pixels a side, and grey only if every file is."""
    shapes = list(_all_or_error(decode.stored_shape, paths))
    counts = collections.Counter(shape[:2] for shape in shapes)
    height, width = max(counts, key=lambda size: (counts[size], size))
    scale = min(_LONGEST_DEFAULT_SIDE / max(height, width), 1)
    channels = max(shape[2] for shape in shapes)
    return max(round(height * scale), 1), max(round(width * scale), 1), channels


def attempt_each(read: Callable[[Path], T], paths: Sequence[Path]) -> Iterator[T | InputError]:
    """Reads `paths` on all cores, in bounded memory. A file that fails yields its error."""

    def attempt(path: Path) -> T | InputError:
        try:
            return read(path)
        except InputError as error:
            return error

    with futures.ThreadPoolExecutor() as threads:
        for start in range(0, len(paths), _FILES_AT_ONCE):
            began = time.perf_counter()
            first = attempt(paths[start])
            apply = threads.map if time.perf_counter() - began > _SECONDS_WORTH_A_THREAD else map
            yield first
            yield from apply(attempt, paths[start + 1 : start + _FILES_AT_ONCE])


def _all_or_error(read: Callable[[Path], T], paths: Sequence[Path]) -> Iterator[T]:
    failures = []
    for result in attempt_each(read, paths):
        if isinstance(result, InputError):
            failures.append(f"  {result}")
        elif not failures:
            yield result
    if failures:
        raise InputError(
            f"{len(failures)} of {len(paths)} files cannot be read. Repair or remove them; "
            "`tf-robust check` lists them all.\n" + "\n".join(failures[:_NAMED_IN_ERRORS])
        )


def _pool(files: listing.Listing, classes: list[str], shape: Sequence[int], name: str) -> Pool:
    stamps = list(_all_or_error(_stamp, files.paths))
    cached = storage.cache_path(stamps, tuple(shape), suffix=".npy")
    key_file = cached.with_suffix(".keys.npy")
    if not (cached.exists() and key_file.exists()):
        images = _all_or_error(reader(shape), files.paths)
        storage.write_npy(cached, images, (len(stamps), *shape), np.uint8)
        storage.write_npy(key_file, map(_content_key, files.paths), [len(stamps)], np.uint64)
    labels = None
    if files.names is not None:
        labels = [*map({name: index for index, name in enumerate(classes)}.get, files.names)]
    pool = Pool.of(storage.open_npy(cached), labels, classes if labels else None, name)
    spelt = dict(zip(files.names or (), files.spelt or (), strict=True))
    if any(name != spelling for name, spelling in spelt.items()):
        pool = dataclasses.replace(pool, spellings=tuple(spelt.get(c, c) for c in classes))
    keys = np.load(key_file)
    pool = dataclasses.replace(pool, keys=keys, paths=np.array([*map(str, files.paths)], object))
    # Folders list class after class. Mixing them makes the first N images a fair sample, and
    # other bits of the hash do it than those that choose the splits.
    return pool.select(np.argsort(keys.byteswap(), kind="stable"))


def _stamp(path: Path) -> tuple[str, int, int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _content_key(path: Path) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(path.read_bytes()).digest()[:8], np.uint64)
