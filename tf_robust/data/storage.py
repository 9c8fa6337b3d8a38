"""Arrays of images that are read by row, so that a source may be far larger than memory."""

import contextlib
import csv
import hashlib
import math
import os
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from tf_robust.ground import files
from tf_robust.ground.errors import InputError

IN_MEMORY_BYTES = 1 << 29
"""Images up to this size are loaded whole. Larger sets stay on disk."""

_BLOCK_BYTES = 1 << 22
_PARSER_ERRORS = (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error)


class Images(Protocol):
    """What a NumPy array offers, and all that the library asks of stored images."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


class FileRows:
    """Rows of a C-ordered array inside a file.

    Plain reads keep the process small, where a memory map would count every page it touched.
    """

    def __init__(self, path: Path, offset: int, shape: Sequence[int], dtype: Any) -> None:
        self.path, self._offset = path, offset
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        missing = offset + size_of(self) - path.stat().st_size
        if missing > 0:
            raise InputError(f"{path} is truncated: it lacks its last {missing:,} bytes.")

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        # A batch may take one row from each of hundreds of files, so opening must be cheap.
        file = os.open(self.path, os.O_RDONLY)
        try:
            for slot, row in enumerate(rows.tolist()):
                if os.preadv(file, [result[slot]], self._offset + row * row_bytes) != row_bytes:
                    raise InputError(f"{self.path} was cut short while it was being read.")
        finally:
            os.close(file)
        return result


class Selected:
    """Some rows of other images, in a given order."""

    def __init__(self, images: Images, rows: np.ndarray) -> None:
        self._images, self._rows = images, rows
        self.shape, self.dtype = (len(rows), *images.shape[1:]), images.dtype

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._images[self._rows[rows]]


class Joined:
    """Several arrays end to end. If any holds floats, all are read as floats."""

    def __init__(self, parts: Sequence[Images]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *(part.shape[0] for part in parts)])
        self.shape = (int(self._starts[-1]), *parts[0].shape[1:])
        self.dtype = np.result_type(*(part.dtype for part in parts))

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        order = np.argsort(rows)
        ordered = rows[order]
        owners = np.searchsorted(self._starts, ordered, side="right") - 1
        inside = ordered - self._starts[owners]
        runs = np.unique(owners, return_index=True, return_counts=True)
        for owner, start, count in np.transpose(runs).tolist():
            part = self._parts[owner][inside[start : start + count]]
            result[order[start : start + count]] = as_dtype(part, self.dtype)
        return result


def as_dtype(images: np.ndarray, dtype: Any) -> np.ndarray:
    """Converts between uint8 and float32 in [0, 1]."""
    if images.dtype == dtype:
        return images
    if dtype == np.uint8:
        return np.asarray(np.rint(images * 255), np.uint8)
    return images / np.float32(255) if images.dtype == np.uint8 else images.astype(np.float32)


def size_of(images: Images) -> int:
    return math.prod(images.shape) * images.dtype.itemsize


def chunks(count: int, size: int) -> list[np.ndarray]:
    """The row numbers below `count`, in runs of at most `size`."""
    return [np.arange(start, min(start + size, count)) for start in range(0, count, size)]


def rows_per_chunk(image_shape: Sequence[int], pixels: int = 1 << 22) -> int:
    return max(pixels // math.prod(image_shape), 1)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a parser's complaint into an error that names the file."""
    try:
        yield
    except InputError:
        raise
    except (*_PARSER_ERRORS, tokenize.TokenError, csv.Error) as error:
        raise InputError(f"{path} is truncated or not in the expected format: {error}") from error
    except MemoryError as error:
        raise InputError(f"{path} is damaged, or too large for memory: {error}") from error


def write_npy(path: Path, parts: Iterable[np.ndarray], shape: Sequence[int], dtype: Any) -> None:
    """Writes consecutive `parts` of an array to one `.npy` file, atomically.

    A checksum of the file follows the array, where NumPy ignores it.
    """
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(shape)}
    files.require_space(path.parent, math.prod(shape) * np.dtype(dtype).itemsize, path.name)
    with files.atomic(path) as draft, draft.open("w+b") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(0)
        checksum = zlib.crc32(file.read())
        for part in parts:
            file.write(content := np.ascontiguousarray(part, dtype).data)
            checksum = zlib.crc32(content, checksum)
        file.write(checksum.to_bytes(4, "little"))


def read_npy(path: Path) -> np.ndarray:
    """The whole array of a `.npy` file."""
    with reading(path), path.open("rb") as file:
        return read_array(file, path.stat().st_size)


def read_array(file: IO[bytes], size: int) -> np.ndarray:
    """The array in a `.npy` stream of `size` bytes. Its header is checked before it is believed."""
    _header(file, size, None)
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def open_npy(path: Path, budget: int | None = None) -> Images:
    """The array of a `.npy` file, left on disk if it is larger than `budget` bytes."""
    with reading(path), path.open("rb") as file:
        shape, dtype, on_disk = _header(file, path.stat().st_size, budget)
        return FileRows(path, file.tell(), shape, dtype) if on_disk else read_npy(path)


def open_npz_member(path: Path, key: str, budget: int | None = None) -> Images:
    """One array of an `.npz` file. A large compressed one is unpacked into the cache, once."""
    with zipfile.ZipFile(path) as archive:
        member = archive.getinfo(f"{key}.npy")
        with archive.open(member) as file:
            shape, dtype, on_disk = _header(file, member.file_size, budget)
            header_bytes = file.tell()
            if not on_disk:
                file.seek(0)
                return read_array(file, member.file_size)
            if member.compress_type != zipfile.ZIP_STORED:
                blocks = (np.frombuffer(block, dtype) for block in _blocks(file))
                identity = (path.name, member.CRC, member.file_size)
                return open_npy(cached(identity, lambda: blocks, shape, dtype), budget)
    with path.open("rb") as raw:
        # A member's bytes follow its 30-byte local header, its name and its extra field.
        raw.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4)))
    return FileRows(path, start + header_bytes, shape, dtype)


Parts = Callable[[], Iterable[np.ndarray]]


def gathered(identity: Callable[[], Any], parts: Parts, shape: Sequence[int], dtype: Any) -> Images:
    """The array that `parts` make up: in memory if it is small, and otherwise in the cache."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= IN_MEMORY_BYTES:
        return np.concatenate(list(parts()))
    return open_npy(cached(identity(), parts, shape, dtype))


def cached(identity: Any, parts: Parts, shape: Sequence[int], dtype: Any) -> Path:
    """A `.npy` file in the cache, which is made from `parts` if it is missing or damaged."""
    path = cache_path(identity, tuple(shape), np.dtype(dtype).str, suffix=".npy")
    if not _is_intact(path):
        write_npy(path, parts(), shape, dtype)
    return path


def cache_path(*identity: Any, suffix: str) -> Path:
    """A file in the cache, named after everything that decides its content."""
    digest = hashlib.sha256(repr((files.FORMAT_VERSION, identity)).encode()).hexdigest()
    return files.cache_folder() / f"{digest[:32]}{suffix}"


def stamp(path: Path) -> tuple[str, int, int, int]:
    """What changes whenever a file does, to name the cache entries that are made from it."""
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_intact(path: Path) -> bool:
    checksum = 0
    with contextlib.suppress(OSError), path.open("rb") as file:
        for block in _blocks(file):
            checksum = zlib.crc32(block, checksum)
    # Any content that is followed by its own CRC-32 has this CRC-32. So do four zero bytes.
    return checksum == 0x2144DF1C and path.stat().st_size > 4


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(_BLOCK_BYTES), b"")


def _header(
    file: IO[bytes], size: int, budget: int | None
) -> tuple[tuple[int, ...], np.dtype, bool]:
    """An array's shape and type, and whether it should stay on disk."""
    first = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read(file)
    promised, present = math.prod(shape) * dtype.itemsize, size - file.tell()
    if promised > present and not dtype.hasobject:
        raise ValueError(
            f"its header promises an array of shape {shape}, which takes {promised:,} bytes, but "
            f"only {present:,} follow. Save or download it again."
        )
    large = promised > (IN_MEMORY_BYTES if budget is None else budget)
    return shape, dtype, large and not fortran and len(shape) == 4 and dtype in ("u1", "f4")
