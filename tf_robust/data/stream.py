"""Shuffled batches from one or several pools. Each batch is a function of the seed and the step."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_robust.data import storage
from tf_robust.data.pool import Pool
from tf_robust.ground.errors import InputError

Arrays = dict[str, np.ndarray]


class Stream:
    """Pools that fill each batch in fixed `shares`. An epoch is one pass over the first.

    Every pool is reshuffled as a whole for each pass, so its order on disk does not matter.
    Batches are dicts: `image`, and where they apply `label`, `source` and `weight`.

    Args:
        weights: A loss weight for each image of the first pool.
    """

    def __init__(
        self,
        pools: Sequence[Pool],
        shares: Sequence[float] = (1.0,),
        weights: np.ndarray | None = None,
    ) -> None:
        self.pools, self.shares, self.weights = list(pools), np.array(shares), weights
        self.dtype = np.result_type(*(pool.images.dtype for pool in pools))
        self._orders: dict[int, tuple[Any, np.ndarray]] = {}

    def steps_per_epoch(self, batch_size: int) -> int:
        return int(np.ceil(len(self.pools[0]) / (batch_size * (self.shares[0] or 1))))

    def dataset(
        self,
        first_step: Callable[[], int],
        steps: int,
        batch_size: int,
        *,
        seed: int | None = 0,
        replicas: int = 1,
    ) -> tf.data.Dataset:
        """An epoch of `steps` full batches, from `first_step()` as it is when iteration begins.

        A `seed` of None keeps the stored order. Each replica's slice holds the same shares.
        """
        sources = self._layout(batch_size, replicas)

        def batches() -> Iterator[Arrays]:
            start = first_step()
            return (self._batch(step, sources, seed) for step in range(start, start + steps))

        return _as_dataset(batches, self._batch(0, sources, seed), steps, batch_size)

    def _layout(self, batch_size: int, replicas: int) -> np.ndarray:
        """The source of each row of a batch."""
        if len(self.pools) == 1:
            return np.zeros(batch_size, np.int32)
        counts = np.diff(np.rint(np.cumsum([0, *self.shares]) * (batch_size // replicas)))
        if batch_size % replicas or ((counts == 0) & (self.shares > 0)).any():
            raise InputError(
                f"A batch of {batch_size} cannot hold the shares {self.shares.tolist()} on each of "
                f"{replicas} replicas. Use a larger batch that the replicas divide."
            )
        return np.tile(
            np.repeat(np.arange(len(counts), dtype=np.int32), counts.astype(int)), replicas
        )

    def _batch(self, step: int, sources: np.ndarray, seed: int | None) -> Arrays:
        images = np.empty((len(sources), *self.pools[0].image_shape), self.dtype)
        labels, weights = np.zeros(len(sources), np.int32), np.ones(len(sources), np.float32)
        for source, pool in enumerate(self.pools):
            slots = np.flatnonzero(sources == source)
            if len(slots) == 0:
                continue
            rows = self._rows(source, step * len(slots), len(slots), seed)
            images[slots] = storage.as_dtype(pool.images[rows], self.dtype)
            if pool.labels is not None:
                labels[slots] = pool.labels[rows]
            # Rows come in whole numbers, and the weights make up the difference to the share.
            weights[slots] = self.shares[source] * len(sources) / len(slots)
            if source == 0 and self.weights is not None:
                weights[slots] *= self.weights[rows % len(self.weights)]
        batch = {"image": images}
        if all(pool.labels is not None for pool in self.pools):
            batch["label"] = labels
        if len(self.pools) > 1:
            batch["source"] = sources
        if len(self.pools) > 1 or self.weights is not None:
            batch["weight"] = weights
        return batch

    def _rows(self, source: int, position: int, count: int, seed: int | None) -> np.ndarray:
        """`count` rows of a pool, from `position` in its endless sequence of shuffled passes."""
        size = len(self.pools[source])
        passes, rows = np.divmod(np.arange(position, position + count), size)
        if seed is None:
            return rows
        for number in np.unique(passes):
            key = (seed, source, size, int(number))
            known, order = self._orders.get(source, (None, rows))
            if known != key:
                order = np.random.default_rng(key).permutation(size)
                self._orders[source] = (key, order)
            rows[passes == number] = order[rows[passes == number]]
        return rows


def in_order(pool: Pool, batch_size: int) -> tf.data.Dataset:
    """Every image of `pool` exactly once. The last batch may be short."""
    runs = list(pool.chunks(batch_size))

    def batch(rows: np.ndarray) -> Arrays:
        labels = {} if pool.labels is None else {"label": pool.labels[rows]}
        return {"image": pool.images[rows], **labels}

    return _as_dataset(lambda: map(batch, runs), batch(runs[0]), len(runs), None)


def _as_dataset(
    batches: Callable[[], Iterator[Arrays]], example: Arrays, count: int, batch_size: int | None
) -> tf.data.Dataset:
    signature = {
        name: tf.TensorSpec((batch_size, *array.shape[1:]), array.dtype)
        for name, array in example.items()
    }
    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
    options = tf.data.Options()
    options.autotune.enabled = False
    # Every worker makes the same batch and keeps its own slice of it.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return (
        dataset.apply(tf.data.experimental.assert_cardinality(count))
        .prefetch(4)
        .with_options(options)
    )
