"""Chooses images class by class."""

import dataclasses

import numpy as np
import scipy.special

from tf_robust.data import Pool
from tf_robust.network import Classifier


def in_proportion(labels: np.ndarray, count: int) -> np.ndarray:
    """`count` labels, with each class as common as it is in `labels`."""
    positions = (np.arange(count) + 0.5) * len(labels) / count
    return np.take(np.sort(labels), positions.astype(int))


def best_of_each_class(pool: Pool, merits: np.ndarray, count: int) -> Pool:
    """`count` images, in order: the same share of each class, and of it the highest in `merits`."""
    standing = np.empty(len(pool))
    for members in by_class(pool).values():
        order = members[np.argsort(-merits[members], kind="stable")]
        standing[order] = (np.arange(len(order)) + 0.5) / len(order)
    return pool.select(np.sort(np.argsort(standing, kind="stable")[:count]))


def labelled_by(classifier: Classifier, pool: Pool) -> tuple[Pool, np.ndarray]:
    """`pool` with the classifier's labels, and the log-odds that it gives each of them."""
    logits = classifier.logits_of(pool)
    ranked = np.sort(logits, 1)
    odds = ranked[:, -1] - scipy.special.logsumexp(ranked[:, :-1], 1)
    return dataclasses.replace(pool, labels=logits.argmax(1).astype(np.int32)), odds


def by_class(pool: Pool) -> dict[int, np.ndarray]:
    """The rows of each class. Images without labels are all of class 0."""
    labels = np.zeros(len(pool), np.int32) if pool.labels is None else pool.labels
    order = np.argsort(labels, kind="stable")
    present, starts = np.unique(labels[order], return_index=True)
    return dict(zip(present.tolist(), np.split(order, starts[1:]), strict=True))


def draw(
    pool: Pool, counts: dict[int, int], rng: np.random.Generator, parts: int = 1
) -> list[Pool]:
    """Samples of `pool` that share no image, each with `counts` of every class, in random order."""
    members = by_class(pool)
    rows = [rng.choice(members[c], (parts, count), replace=False) for c, count in counts.items()]
    return [pool.select(rng.permutation(part)) for part in np.concatenate(rows, 1)]
