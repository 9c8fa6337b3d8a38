"""Streams a proxy that is far larger than the process may grow, beside plain reads of its rows.

    python benchmarks/streaming.py SCRATCH_FOLDER [GIGABYTES]

The set is written in class order, as one `.bin` file and then as `generate`'s shards. The cache is
warm only if the machine's memory can hold it.
"""

import math
import multiprocessing
import os
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import compare

import tf_robust
from tf_robust.data import Pool, Seen, shards

SHAPE, BATCH, STEPS = (32, 32, 3), 512, 200
ROW = math.prod(SHAPE)


def write(folder: Path, count: int, *, raw: bool) -> Path:
    pixels = np.random.default_rng(0).integers(0, 256, (10_000, *SHAPE), np.uint8)
    labels, planned = np.arange(count) * 10 // count, shards.plan(folder, count, SHAPE)
    if raw:
        np.save(folder / "set_labels.npy", labels)
        with (folder / "set_images.bin").open("wb") as file:
            file.writelines(pixels[: shard.size].data for shard in planned)
        return folder / "set_images.bin"
    shards.announce(planned, None, Seen.nothing())
    for shard in planned:
        shard.write(Pool(pixels[: shard.size], labels[shard.start :][: shard.size]))
    return folder


def warm(folder: Path) -> None:
    os.sync()
    for path in folder.iterdir():
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure(source: Path) -> None:
    before, rng = peak_gigabytes(), np.random.default_rng(0)
    real = np.zeros((10, *SHAPE), np.uint8), np.arange(10)
    starts = iter(range(0, 10**9, STEPS))
    stream = tf_robust.mix(real, source, real_share=0).dataset(starts.__next__, STEPS, BATCH)
    paths = sorted(source.glob("*.npz"))[:-1] if source.is_dir() else [source]
    opened, rows = [os.open(path, os.O_RDONLY) for path in paths], paths[0].stat().st_size // ROW

    def plain_reads() -> int:
        places = rng.integers(0, (len(opened), rows), (STEPS * BATCH, 2)).tolist()
        return sum(len(os.pread(opened[file], ROW, row * ROW)) for file, row in places) // ROW

    rivals = {"mix": lambda: sum(BATCH for _ in stream), "os.pread alone": plain_reads}
    compare(f"{len(paths)} files", rivals, rounds=3)
    print(f"  memory grew by {peak_gigabytes() - before:.2f} GB", flush=True)


if __name__ == "__main__":
    images = int(float(sys.argv[2] if sys.argv[2:] else 20) * 1e9 / ROW)
    for as_raw in (True, False):
        with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
            written = write(Path(scratch), images, raw=as_raw)
            warm(Path(scratch))
            reader = multiprocessing.get_context("spawn").Process(target=measure, args=[written])
            reader.start()
            reader.join()
