"""How many images the search for copies joins, how long it takes, and how many copies it finds.

    python benchmarks/copies.py DATA [COPIES]

DATA is anything that --data takes, of which the first 50,000 training images are used. A thousand
of them are re-saved and resized in several ways, and looked up. So are the images of COPIES, at
the size of DATA's, and the test images of DATA if it has any.
"""

import functools
import io
import sys
import time

import numpy as np
from PIL import Image

import tf_robust
from tf_robust.data import Pool, Seen, conform, copies


def resaved(image: Image.Image, quality: int) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer)


def resized(image: Image.Image, scale: float) -> Image.Image:
    return image.resize((round(image.width * scale), round(image.height * scale)))


CHANGES = {
    **{f"JPEG at quality {q}": functools.partial(resaved, quality=q) for q in (90, 75, 50)},
    **{f"resized to {s:.0%}": functools.partial(resized, scale=s) for s in (2, 0.75, 0.5)},
}


def main(data: str, others: str | None = None) -> None:
    splits = tf_robust.load(data)
    pool = splits.train.head(50_000)
    began = time.process_time()
    family = copies.families(pool)
    took = time.process_time() - began
    joined = np.bincount(family)[family] > 1
    print(f"Joined {joined.sum()} of {len(pool):,} ({joined.mean():.3%}) in {took:.1f} CPU s")

    seen = Seen.of(pool)
    originals = [Image.fromarray(pixels.squeeze()) for pixels in pool.head(1000).pixels()]
    for name, change in CHANGES.items():
        changed = conform(Pool.of([np.asarray(change(x)) for x in originals]), pool.image_shape)
        print(f"  {name:<20}{seen.contains(changed).mean():7.1%} found")
    test = tf_robust.load(others, pool.image_shape).for_testing() if others else splits.test
    if test:
        print(f"  {test.name}: {seen.contains(test).sum():,} of {len(test):,} are copies")


if __name__ == "__main__":
    main(*sys.argv[1:])
