"""The folder of generated images: `.npz` shards, a manifest, and a record of what the generator saw."""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tf_robust import files
from tf_robust.data import arrays
from tf_robust.data.pool import Pool
from tf_robust.errors import InputError

MANIFEST = "shards.json"

_SEEN = "seen.npy"
_NATURAL_DUPLICATES = 0.05
"""The share of held-out images that may have a twin among the training images by chance."""


def shard_name(index: int) -> str:
    return f"shard_{index:05d}.npz"


def write_manifest(
    folder: Path, shard_count: int, classes: Sequence[str] | None, seen: Pool | None, validation: Pool | None
) -> None:
    """Announces the shards. `seen` is what the generator trained on, if that is known."""
    if seen is not None:
        with files.atomic(folder / _SEEN) as draft:
            np.save(draft, _fingerprints(seen))
    manifest = {
        "shards": [shard_name(index) for index in range(shard_count)],
        "classes": classes,
        "validation": validation.digest() if validation else None,
    }
    files.write_json(folder / MANIFEST, manifest)


def write_shard(folder: Path, index: int, images: np.ndarray, labels: np.ndarray) -> None:
    with files.atomic(folder / shard_name(index)) as draft:
        np.savez(draft, image=images, label=labels)


def read(folder: Path) -> Pool:
    manifest = files.read_json(folder / MANIFEST)
    parts = [folder / name for name in manifest["shards"]]
    if missing := [part for part in parts if not part.exists()]:
        raise InputError(f"{missing[0]} is missing. Repeat the `generate` command to finish it.")
    pool = arrays.read_npz_parts(parts, str(folder))
    return dataclasses.replace(pool, classes=tuple(manifest["classes"] or ()) or None)


def refuse_if_seen(folder: Path, held_out: Pool) -> None:
    """A generator that trained on validation or test images would leak them into training."""
    if (folder / _SEEN).is_file():
        share = np.isin(_fingerprints(held_out), np.load(folder / _SEEN)).mean()
        if share > _NATURAL_DUPLICATES:
            raise InputError(
                f"The generator of {folder} trained on {share:.0%} of the images that this run "
                "holds out, which would inflate its scores. Give `generate` and `train` the same "
                "--data and --test_data."
            )


def _fingerprints(pool: Pool) -> np.ndarray:
    images = (image for rows in pool.chunks() for image in pool.images[rows])
    digests = b"".join(hashlib.blake2b(image.tobytes(), digest_size=8).digest() for image in images)
    return np.frombuffer(digests, np.uint64)
