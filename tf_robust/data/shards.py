"""A folder of generated images: `.npz` shards, a manifest, and what the generator has seen."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tf_robust.data import arrays
from tf_robust.data.copies import Seen
from tf_robust.data.pool import Pool
from tf_robust.ground import files
from tf_robust.ground.errors import InputError

MANIFEST = "shards.json"

_MOST_IMAGES = 10_000
_MOST_BYTES = 1 << 26


@dataclasses.dataclass(frozen=True)
class Shard:
    """The `size` images from position `start` of the set in `folder`."""

    folder: Path
    start: int
    size: int

    @property
    def path(self) -> Path:
        return self.folder / f"from_{self.start:010d}_of_{self.size}.npz"

    def write(self, pool: Pool) -> None:
        labels = {} if pool.labels is None else {"label": pool.labels}
        with files.atomic(self.path) as draft:
            np.savez(draft, allow_pickle=False, image=pool.pixels(), **labels)


def plan(folder: Path, count: int, image_shape: Sequence[int]) -> list[Shard]:
    """The shards of `count` images. A larger count keeps all the full ones."""
    size = max(min(_MOST_IMAGES, _MOST_BYTES // math.prod(image_shape)), 1)
    return [Shard(folder, start, min(size, count - start)) for start in range(0, count, size)]


def announce(shards: Sequence[Shard], classes: Sequence[str] | None, seen: Seen) -> None:
    """Writes the manifest, before any shard, so that an unfinished set is never taken as whole.

    Args:
        seen: The images that the generator trained on.
    """
    folder = shards[0].folder
    seen.save(folder)
    files.write_json(
        folder / MANIFEST, {"classes": classes, "shards": [s.path.name for s in shards]}
    )


def read(folder: Path) -> Pool:
    manifest = files.read_json(folder / MANIFEST)
    parts = [folder / name for name in manifest["shards"]]
    if missing := [part for part in parts if not part.exists()]:
        raise InputError(f"{missing[0]} is missing. Repeat the `generate` command to finish it.")
    classes = tuple(manifest["classes"]) if manifest["classes"] else None
    pool = arrays.read_npz_parts(parts, str(folder))
    if (seen := Seen.load(folder)) is None:
        raise InputError(
            f"{folder / Seen.FILES[0]} is missing, so leaks cannot be ruled out. Repeat the "
            "`generate` command to restore it."
        )
    return dataclasses.replace(pool, classes=classes, seen=seen)
