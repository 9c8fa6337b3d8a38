"""Common corruptions (Hendrycks and Dietterich 2019): a published set, or regenerated ones."""

import dataclasses
import functools
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tf_robust.data import arrays, conform, storage
from tf_robust.data.pool import Pool
from tf_robust.ground import files
from tf_robust.ground.errors import InputError

TYPES = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
"""The standard 15. Published folders hold four more, which means leave out."""

REGENERATED = "regenerated"

_SEVERITIES = 5
_LEAST_SIDE = 32


class Corruption(NamedTuple):
    """One type from one source. Each severity's images are made when they are asked for."""

    source: str
    kind: str
    severities: list[Callable[[], Pool]]


def open_sets(
    corruptions: bool | files.PathLike, pool: Pool, limit: int | None, seed: int
) -> list[Corruption]:
    """What `evaluate`'s argument of that name asks for. Anything amiss is refused here."""
    if isinstance(corruptions, str | os.PathLike):
        return _published(Path(corruptions), pool, limit)
    if not corruptions:
        return []
    corrupt = _library()
    make = functools.partial(_regenerate, corrupt, pool, seed)
    return [
        Corruption(
            REGENERATED, kind, [functools.partial(make, kind, s + 1) for s in range(_SEVERITIES)]
        )
        for kind in TYPES
    ]


def missing_types(tables: dict[str, dict[str, list[float]]]) -> Iterator[str]:
    for source, table in tables.items():
        if missing := [kind for kind in TYPES if kind not in table]:
            yield (
                f"{source} lacks {', '.join(missing)}. Its mean covers {len(table)} of the "
                f"{len(TYPES)} standard types, and cannot be compared with published ones."
            )


def _published(folder: Path, pool: Pool, limit: int | None) -> list[Corruption]:
    """CIFAR-10-C's layout: `TYPE.npy` holds the test set five times, severity 1 first."""
    present = [kind for kind in TYPES if (folder / f"{kind}.npy").exists()]
    if not present or not (folder / "labels.npy").exists():
        raise InputError(f"{folder} must hold labels.npy, and files such as {TYPES[0]}.npy.")
    with arrays.reading(folder / "labels.npy"):
        labels = np.load(folder / "labels.npy")
    size, extra = divmod(len(labels), _SEVERITIES)
    if extra:
        raise InputError(f"The {len(labels)} labels of {folder} are not five equal severities.")

    def block(whole: Pool, severity: int) -> Pool:
        part = whole.select(np.arange(severity * size, (severity + 1) * size))
        return conform(part.first(limit), pool.image_shape)

    sets = []
    for kind in present:
        with arrays.reading(path := folder / f"{kind}.npy"):
            whole = Pool.of(storage.open_npy(path, budget=0), labels, name=str(path))
        if pool.classes:
            whole.check_labels(len(pool.classes))
        blocks: list[Any] = [functools.partial(block, whole, s) for s in range(_SEVERITIES)]
        sets.append(Corruption(folder.resolve().name, kind, blocks))
    return sets


def _library() -> Callable[..., np.ndarray]:
    try:
        from imagecorruptions import corrupt
    except ImportError as error:
        raise InputError(
            "Regenerating corruptions needs the `corruptions` extra, and on Linux the libgl1 "
            f"package: pip install 'tf-robust[corruptions]' ({error})"
        ) from error
    return corrupt  # type: ignore[no-any-return]


def _regenerate(
    corrupt: Callable[..., np.ndarray], pool: Pool, seed: int, kind: str, severity: int
) -> Pool:
    height, width, _ = pool.image_shape
    large = conform(pool, (max(height, _LEAST_SIDE), max(width, _LEAST_SIDE), 3))
    # The library draws from NumPy's global generator, but for two types that take a seed.
    outer = np.random.get_state()
    np.random.seed((seed, zlib.crc32(kind.encode()), severity))

    def one(image: np.ndarray) -> np.ndarray:
        own = {"seed": np.random.randint(2**31)} if kind in ("impulse_noise", "glass_blur") else {}
        return corrupt(storage.as_dtype(image, np.uint8), severity, kind, **own)

    try:
        images = np.stack([one(image) for rows in large.chunks() for image in large.images[rows]])
    finally:
        np.random.set_state(outer)
    return conform(dataclasses.replace(pool, images=images), pool.image_shape)
