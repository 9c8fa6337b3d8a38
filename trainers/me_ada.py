"""Maximum-entropy adversarial data augmentation (Zhao et al. 2020)."""

import dataclasses
import logging
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tf_robust import models
from tf_robust.data import Pool, Stream, storage
from tf_robust.data.pool import join
from tf_robust.ground import files
from tf_robust.ground.errors import InputError
from tf_robust.network import logits
from tf_robust.runtime import cluster
from tf_robust.trainers.ascent import Ascent
from tf_robust.trainers.feed import Feed
from tf_robust.trainers.standard import Standard

_log = logging.getLogger(__name__)


class MEADA(Standard):
    """Plain training on a pool that doubles in each round, by a harder copy of every image in it.

    Epochs keep the length that the original data gives them. The defaults are the paper's for
    CIFAR, and `Ascent` has the formula.

    Args:
        rounds_after: The numbers of finished epochs after which a round takes place.
        entropy_weight: The paper's β. With 0 this is ADA (Volpi et al. 2018).
        distance_weight: The paper's γ.
        feature_layer: The name of the layer that gets the features. Else the last dense one.
        keep_floats: Store new images as floats, rather than truncated to uint8.
        memory_budget: The bytes of new images to hold in memory. Further rounds go to disk.
        **options: As for `Standard`.

    Attributes:
        pool: The training images so far: the originals, then each round's.
    """

    def __init__(
        self,
        model: keras.Model,
        *,
        rounds_after: Sequence[int] = (1, 2),
        steps: int = 15,
        step_size: float = 0.039,
        entropy_weight: float = 10.0,
        distance_weight: float = 1.0,
        feature_layer: str | None = None,
        draws: int = 10,
        keep_floats: bool = False,
        memory_budget: int = 2 << 30,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        if not rounds_after or min(rounds_after) < 1:
            raise InputError(f"rounds_after lists epochs from 1, unlike {rounds_after}.")
        self.rounds_after, self.feature_layer = tuple(sorted(rounds_after)), feature_layer
        self.memory_budget = memory_budget
        self._settings = (steps, step_size, entropy_weight, distance_weight, draws)
        self._kept_dtype = np.dtype(np.float32 if keep_floats else np.uint8)
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    @property
    def pool(self) -> Pool:
        return self._stream.pools[0]

    def build_objective(self, image_shape: tuple[int, ...]) -> None:
        try:
            layer = (
                self.network.layer(self.feature_layer)
                if self.feature_layer
                else models.last_dense(self.model)
            )
        except ValueError as error:
            raise InputError(f"{error} Give MEADA the name of a feature_layer.") from error
        self.network.frozen_with_input_of(layer)(logits.probe_images(image_shape))
        self.ascent = Ascent(self.network, layer, *self._settings)

    def prepare(self, feed: Feed, epochs: int) -> None:
        super().prepare(feed, epochs)
        if self.rounds_after[-1] >= epochs:
            raise InputError(
                f"ME-ADA's rounds come after epochs {list(self.rounds_after)}, so training needs "
                f"more than {self.rounds_after[-1]} epochs, not {epochs}. Or change rounds_after."
            )
        if isinstance(feed.source, Stream):
            self._check_space(feed.source.pools[0])

    def training_feed(self, feed: Feed) -> Feed:
        feed = feed.with_pools()
        self._stream, self._rounds_done = feed.source, 0
        self._stream.dtype = np.result_type(self._stream.dtype, self._kept_dtype)
        self._check_space(self.pool)
        return feed

    def own_callbacks(self) -> list[keras.callbacks.Callback]:
        growth = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: self._grow(epoch),
            # A finished run that is taken up again has no epochs left in which to read its pool.
            on_train_end=lambda _: self._grow(0 if self.stop_training else math.inf),
        )
        return [*super().own_callbacks(), growth]

    def _grow(self, epoch: float) -> None:
        for number, due in enumerate(self.rounds_after, 1):
            if self._rounds_done < number and due <= epoch:
                kept = self.folder / f"round_{number}.npy" if self.folder else None
                if kept and (due < epoch or self._steps_to_skip):  # Made before a restart.
                    images = storage.open_npy(kept, self._budget_left())
                else:
                    _log.info(
                        "Round %d: making harder copies of %s images.",
                        number,
                        f"{len(self.pool):,}",
                    )
                    images = self._new_images(number, kept if cluster.is_chief() else None)
                self._stream.pools[0] = join(
                    [self.pool, dataclasses.replace(self.pool, images=images)]
                )
                self._rounds_done = number

    def _new_images(self, number: int, path: Path | None) -> storage.Images:
        dtype, shape = self._kept_dtype, self.pool.images.shape
        with self.distribute_strategy.scope():
            parts = self.ascent.over(self.pool, (self.seed, number))
            # The margin keeps a pixel that has not moved from dropping a level.
            parts = (p if dtype == np.float32 else (p * 255 + 1e-3).astype(dtype) for p in parts)
            if path is None and np.prod(shape) * dtype.itemsize <= self._budget_left():
                return np.concatenate(list(parts))
            if path is None:
                self._scratch = self._scratch or tempfile.TemporaryDirectory(
                    dir=self._spill_folder()
                )
                path = Path(self._scratch.name) / f"round_{number}.npy"
            storage.write_npy(path, parts, shape, dtype)
        return storage.open_npy(path, self._budget_left())

    def _budget_left(self) -> int:
        """Earlier rounds together hold a little less than the pool does now."""
        pool_bytes = int(np.prod(self.pool.images.shape)) * self._kept_dtype.itemsize
        return self.memory_budget - (pool_bytes - (pool_bytes >> self._rounds_done))

    def _check_space(self, pool: Pool) -> None:
        size = (
            int(np.prod(pool.images.shape))
            * self._kept_dtype.itemsize
            * (2 ** len(self.rounds_after) - 1)
        )
        if self.folder:
            size -= sum(path.stat().st_size for path in self.folder.glob("round_*.npy"))
        if self.folder or size > self.memory_budget:
            files.require_space(self.folder or files.cache_folder(), size, "ME-ADA's pool")

    @staticmethod
    def _spill_folder() -> Path:
        # The system's temporary folder is often held in memory.
        files.cache_folder().mkdir(parents=True, exist_ok=True)
        return files.cache_folder()
