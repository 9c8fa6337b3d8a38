"""The report's gallery of what ME-ADA generated."""

import numpy as np

from tf_robust.data import Pool
from tf_robust.report.blocks import Section, Strip

_SHOWN = 6


def generated_gallery(pool: Pool, rounds: int, classes: list[str]) -> Section:
    """Some originals of a pool that has doubled `rounds` times, each with its descendants."""
    originals = len(pool) >> rounds
    strips = []
    for row in range(min(_SHOWN, originals)):
        images = pool.floats(row + originals * (2 ** np.arange(rounds + 1) - 1))
        captions = [classes[pool.require_labels()[row]], *(f"round {n + 1}" for n in range(rounds))]
        strips.append(Strip(list(zip(images, captions, strict=True))))
    text = "Training images, and the harder copies that each round made from the one before."
    return Section("What ME-ADA generated", text, strips=strips)
