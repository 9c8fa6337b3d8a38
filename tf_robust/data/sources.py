"""Opens whatever `--data` names."""

import os
from collections.abc import Sequence
from pathlib import Path

from tf_robust.data import arrays, folders, named, shards
from tf_robust.data.convert import conform
from tf_robust.data.pool import Pool, join
from tf_robust.data.splits import Splits
from tf_robust.ground import files
from tf_robust.ground.errors import InputError

Source = files.PathLike | Sequence[files.PathLike]

_READERS = {".bin": arrays.read_raw, ".mat": arrays.read_mat, ".bz2": arrays.read_usps}


def load(source: Source, shape: Sequence[int] | None = None) -> Splits:
    """Reads a dataset, with images of `shape` if that is given.

    Args:
        source: "demo", a TFDS name, a folder or a file, as docs/data.md describes. A list of
            them is pooled, as the source domains of PACS are.
    """
    if not isinstance(source, str | os.PathLike):
        return _pooled(source, shape)
    path = Path(source).expanduser()
    if not str(source).strip():
        raise InputError("The name of the data is empty.")
    if path.is_dir() and str(source) != "demo":
        splits = _read_folder(path, shape)
    elif path.is_file():
        splits = _read_file(path)
    elif str(source) == "demo":
        splits = named.read_demo()
    elif path.suffix in (".npz", *_READERS) or path.is_absolute() or str(source).endswith("/"):
        raise InputError(f"{path} does not exist.")
    else:
        splits = named.read_tfds(str(source), tuple(shape) if shape else None)
    return splits.map(lambda pool: conform(pool, shape))


def _read_file(path: Path) -> Splits:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return arrays.read_npz(path)
    if suffix not in _READERS:
        raise InputError(
            f"{path} is not data that tf_robust reads. Give a folder of class folders, or a file "
            f"ending in .npz, {', '.join(_READERS)}."
        )
    return Splits(_READERS[suffix](path))


def holds_image_files(path: Path) -> bool:
    """Whether `path` is a folder of pictures, as opposed to one of arrays, or no folder."""
    return path.is_dir() and not _npz_parts(path) and not (path / shards.MANIFEST).exists()


def _npz_parts(folder: Path) -> list[Path]:
    return [part for part in folder.glob("*.npz") if not part.name.startswith(".")]


def _read_folder(path: Path, shape: Sequence[int] | None) -> Splits:
    if (path / "samples" / shards.MANIFEST).exists():
        path /= "samples"
    if (path / shards.MANIFEST).exists():
        return Splits(shards.read(path))
    if holds_image_files(path):
        return folders.read_folder(path, shape)
    parts = _npz_parts(path)
    if any(word in part.stem.lower() for part in parts for word in ("test", "val")):
        raise InputError(
            f"The .npz files in {path} would be pooled as parts of one set, but their names "
            "suggest splits. Give each file by itself, as --data and --test_data."
        )
    return Splits(arrays.read_npz_parts(parts, str(path)))


def _pooled(sources: Sequence[files.PathLike], shape: Sequence[int] | None) -> Splits:
    if not sources:
        raise InputError("The list of data is empty.")
    first = load(sources[0], shape)
    parts = [first, *(load(source, first.train.image_shape) for source in sources[1:])]
    name = ", ".join(map(str, sources))

    def pooled(pools: list[Pool | None]) -> Pool | None:
        present = [pool for pool in pools if pool is not None]
        return join(present, name) if present else None

    return Splits(
        join([part.train for part in parts], name),
        pooled([part.validation for part in parts]),
        pooled([part.test for part in parts]),
    )
