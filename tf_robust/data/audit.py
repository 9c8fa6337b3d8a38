"""Looks a dataset over for what would spoil training, or flatter a test."""

import collections
import dataclasses
import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tf_robust.data import decode, folders, listing, sources
from tf_robust.ground.errors import InputError

UNLABELLED = "(no label)"


@dataclasses.dataclass(frozen=True)
class Item:
    """One readable image. `place` is its path, or its row in a file."""

    split: str
    label: str
    place: str
    size: tuple[int, ...]
    fingerprint: bytes


@dataclasses.dataclass
class Audit:
    items: list[Item] = dataclasses.field(default_factory=list)
    unreadable: list[str] = dataclasses.field(default_factory=list)

    def add(self, source: str, split: str | None = None) -> None:
        """Reads every image of `source`, counting all of them as `split` if that is given."""
        for item in (
            _from_files(Path(source))
            if sources.holds_image_files(Path(source))
            else _from_arrays(source)
        ):
            if isinstance(item, InputError):
                self.unreadable.append(str(item))
            else:
                self.items.append(dataclasses.replace(item, split=split or item.split))

    def duplicates(self) -> list[list[Item]]:
        """The groups of images that have the same pixels."""
        groups = collections.defaultdict(list)
        for item in self.items:
            groups[item.fingerprint].append(item)
        return [group for group in groups.values() if len(group) > 1]


def _from_files(folder: Path) -> Iterator[Item | InputError]:
    for split, files in listing.list_splits(folder).items():
        results = folders.attempt_each(lambda path: _describe(decode.decode(path)), files.paths)
        labels = files.names or [UNLABELLED] * len(files.paths)
        for path, label, result in zip(files.paths, labels, results, strict=True):
            yield (
                result if isinstance(result, InputError) else Item(split, label, str(path), *result)
            )


def _from_arrays(source: str) -> Iterator[Item]:
    for split, pool in sources.load(source).pools().items():
        for rows in pool.chunks() if pool else ():
            for row, pixels in zip(rows, pool.images[rows], strict=True):
                index = UNLABELLED if pool.labels is None else pool.labels[row]
                label = (
                    pool.classes[int(index)]
                    if pool.classes and pool.labels is not None
                    else str(index)
                )
                yield Item(split, label, f"{source}, {split} row {row}", *_describe(pixels))


def _describe(pixels: np.ndarray) -> tuple[tuple[int, ...], bytes]:
    content = repr(pixels.shape).encode() + pixels.tobytes()
    return pixels.shape[:2], hashlib.blake2b(content, digest_size=16).digest()
