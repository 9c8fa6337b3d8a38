"""Decides from a dataset whether the mirror image of a class is still that class.

Where it is, an image's nearest neighbour in its class is as likely to be a mirrored image as an
unmirrored one. For text, digits and arrows it is nearly always unmirrored.
"""

import numpy as np
import scipy.special
import tensorflow as tf

from tf_robust.data import Pool

_LEAST_IMAGES, _MOST_IMAGES, _MOST_CLASSES = 100, 1000, 100
_SIDE, _CELLS, _DIRECTIONS = 32, 4, 8
_OF_ALL, _OF_A_CLASS = 0.65, 0.8
"""Unmirrored neighbours for more than these shares of the images speak against mirroring."""
_CHANCE = 0.001


def objection(pool: Pool) -> str | None:
    """Why these images should not be mirrored, or None if they may be."""
    sample = pool.select(_sampled(np.zeros(len(pool)) if pool.labels is None else pool.labels))
    if len(sample) < _LEAST_IMAGES:
        return "they are too few to tell whether that would change their class"
    labels = np.zeros(len(sample)) if sample.labels is None else sample.labels
    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    small = [
        tf.image.resize(sample.floats(rows), (_SIDE, _SIDE), "area") for rows in sample.chunks(50)
    ]
    grey = np.concatenate(small).mean(-1)
    for describe in (_brightness, _edges):
        plain, mirrored = describe(grey), describe(grey[:, :, ::-1])
        votes = [_votes(plain[rows], mirrored[rows]) for rows in classes]
        if _exceeds(np.concatenate(votes), _OF_ALL, _CHANCE):
            return "their mirror images look unlike them, as those of text and digits do"
        if any(_exceeds(own, _OF_A_CLASS, _CHANCE / len(votes)) for own in votes):
            return "the mirror images of some class look unlike that class"
    return None


def _sampled(labels: np.ndarray) -> np.ndarray:
    """Equally many rows of each of the largest classes."""
    rng, (present, counts) = np.random.default_rng(0), np.unique(labels, return_counts=True)
    largest = present[np.argsort(-counts, kind="stable")[:_MOST_CLASSES]]
    each = _MOST_IMAGES // len(largest)
    parts = [rng.permutation(np.flatnonzero(labels == label))[:each] for label in largest]
    return np.sort(np.concatenate(parts))


def _votes(plain: np.ndarray, mirrored: np.ndarray) -> np.ndarray:
    """Whether each image's nearest neighbour is unmirrored. Ties and copies do not vote."""
    likeness = np.stack([plain @ plain.T, plain @ mirrored.T])
    likeness[:, (likeness[0] > 0.99) | np.eye(len(plain), dtype=bool)] = -1
    own, other = likeness.max(2)
    return np.asarray((own > other)[np.abs(own - other) > 1e-5])


def _exceeds(votes: np.ndarray, share: float, chance: float) -> bool:
    """Whether more than `share` of the votes are true, and a fair coin would not explain that."""
    against = len(votes) - int(votes.sum())
    is_unlikely = scipy.special.bdtr(against, len(votes), 0.5) < chance
    return bool(votes.sum() > share * len(votes) and is_unlikely)


def _brightness(grey: np.ndarray) -> np.ndarray:
    """Small thumbnails, which show where things are."""
    return _unit(grey.reshape(-1, _SIDE // 2, 2, _SIDE // 2, 2).mean((2, 4)))


def _edges(grey: np.ndarray) -> np.ndarray:
    """How strong the edges of each direction are in each cell, which shows how strokes slant."""
    down, across = np.gradient(grey, axis=(1, 2))
    angles = np.arange(_DIRECTIONS) * 2 * np.pi / _DIRECTIONS
    facing = np.cos(np.arctan2(down, across)[..., None] - angles).clip(0) ** 4
    strength = np.hypot(down, across)[..., None] * facing
    side = _SIDE // _CELLS
    return _unit(np.sqrt(strength.reshape(-1, _CELLS, side, _CELLS, side, _DIRECTIONS).sum((2, 4))))


def _unit(values: np.ndarray) -> np.ndarray:
    flat = values.reshape(len(values), -1)
    flat = flat - flat.mean(1, keepdims=True)
    return np.asarray(flat / (np.linalg.norm(flat, axis=1, keepdims=True) + 1e-9))
