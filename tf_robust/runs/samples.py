"""What fills `generate`'s shards: a generator's images or outside ones, labelled and filtered."""

import math
from pathlib import Path

import numpy as np

from tf_robust.data import Pool, arrays
from tf_robust.data.shards import Shard
from tf_robust.ground.errors import InputError
from tf_robust.network import OpenedModel
from tf_robust.proxies import Sampler, selection
from tf_robust.runs.settings import Samples

_DEFAULT_COUNT = 100_000


class SampleMaker:
    """Makes any shard by itself, from the seed and the shard's position.

    Args:
        source: A generator's sampler, or outside images.
        train: The real images, whose classes and class proportions the samples take.
    """

    def __init__(self, settings: Samples, source: Sampler | Pool, train: Pool, seed: int) -> None:
        self._keep, self._source, self._train, self._seed = settings.keep, source, train, seed
        self._classifier = self._scores = None
        self.count, self.classes = settings.count or _DEFAULT_COUNT, train.classes
        if settings.label_with is not None:
            opened = OpenedModel.of(settings.label_with).settled(train)
            self._classifier = opened.classifier(train.image_shape)
            self.classes = opened.aligned(train).classes
        if isinstance(source, Pool):
            available = max(int(len(source) * self._keep), 1)
            self.count = min(settings.count or available, available)
            # Outside sets often come in class order, and every shard should hold every class.
            self._order = np.random.default_rng(seed).permutation(len(source))
        if settings.scores:
            self._scores = _read_scores(Path(settings.scores), source)

    def identity(self) -> dict[str, str | None]:
        """Digests of the files that decide the samples."""
        return {
            "proxy": self._source.digest() if isinstance(self._source, Pool) else None,
            "labelling model": self._classifier.digest() if self._classifier else None,
            "scores": None if self._scores is None else Pool(self._scores).digest(),
        }

    def make(self, shard: Shard) -> Pool:
        start, end = (math.floor(n / self._keep) for n in (shard.start, shard.start + shard.size))
        if isinstance(self._source, Pool):
            pool = self._source.select(self._order[start:end])
        else:
            pool = self._generate(self._source, start, end - start)
        merits = np.zeros(len(pool))
        if self._classifier:
            pool, merits = selection.labelled_by(self._classifier, pool)
        if self._scores is not None:
            merits = -self._scores[self._order[start:end]]
        return selection.best_of_each_class(pool, merits, shard.size)

    def _generate(self, sampler: Sampler, start: int, count: int) -> Pool:
        rng = np.random.default_rng((self._seed, start))
        if not sampler.class_count:
            return Pool(sampler(np.zeros(count), rng))
        labels = rng.permutation(selection.in_proportion(self._train.require_labels(), count))
        return Pool(sampler(labels, rng), labels)


def _read_scores(path: Path, source: Sampler | Pool) -> np.ndarray:
    if not isinstance(source, Pool):
        raise InputError("--scores belong to the images of a --proxy, and none was given.")
    with arrays.reading(path):
        scores = np.asarray(np.load(path), np.float64)
    if scores.shape != (len(source),):
        raise InputError(f"{path} holds {scores.size:,} scores, for {len(source):,} images.")
    return scores
