"""Builds one stage's trainer from its settings, and runs it with checkpoints."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from tf_robust import data, models, schedules
from tf_robust.data import Pool
from tf_robust.ground.errors import InputError
from tf_robust.network import all_layers
from tf_robust.report import terminal
from tf_robust.runs.folder import RunFolder
from tf_robust.runs.monitor import Monitor
from tf_robust.runs.settings import Stage
from tf_robust.trainers import Checkpoints, KeepBest, Trainer
from tf_robust.trainers.adversarial import AdversarialTrainer
from tf_robust.trainers.feed import Feed

_PAPERS_REAL_SHARE = 0.4
_MONITORS = {"robust": "val_robust_accuracy", "clean": "val_accuracy"}

_log = logging.getLogger(__name__)


class ReadyStage:
    """A stage that is ready to run: whatever can be refused has been.

    Attributes:
        history: The logs of its epochs, once it has run.
        kept_epoch: The number of the epoch whose weights it ended with, counting from 1.
        has_trained: Whether `run` took any step, as opposed to finding the stage finished.
    """

    def __init__(
        self,
        name: str,
        stage: Stage,
        model: keras.Model,
        splits: data.Splits,
        *,
        folder: RunFolder,
        seed: int,
        proxies: Sequence[Pool] = (),
        pretrained: bool = False,
        projector: keras.Model | None = None,
    ) -> None:
        self.name, self.settings, self.history = name, stage, list[dict[str, float]]()
        self.kept_epoch, self.has_trained = stage.epochs, False
        self._model, self._folder = model, folder
        self.pool = (
            data.load(stage.data, splits.train.image_shape).train if stage.data else splits.train
        )
        take = self.pool.first if folder.splits_version > 1 else self.pool.head
        self.pool = take(stage.examples)
        self._validation = splits.validation
        self._source = self._mixed(proxies)
        self._batch_size = stage.batch_size or _batch_size_for(self.pool)
        feed = Feed.of(self._source, None, self._batch_size)
        self._steps: int = stage.steps_per_epoch or feed.steps_per_epoch() or 1
        rate = stage.learning_rate * (stage.finetune_factor if pretrained else 1)
        if stage.rate_is_for:
            rate *= min((stage.rate_is_for / max(model.count_params(), 1)) ** 0.2, 3)
        with self._only_its_layers():
            self.trainer = self._new_trainer(seed)
            if projector is not None and hasattr(self.trainer, "projector"):
                self.trainer.projector = projector
            self.trainer.compile(self._new_optimizer(rate))
            self.trainer.prepare(feed, stage.epochs)
        validates = self.trainer.classifies and self._validation is not None
        if stage.select == "robust" and not isinstance(self.trainer, AdversarialTrainer):
            raise InputError(
                "Stage.select = 'robust' needs an adversarial trainer. Use 'clean' or 'last'."
            )
        if stage.select != "last" and not validates:
            raise InputError(
                "This stage has no labelled validation, so Stage.select must be 'last'."
            )
        self._validation = self._validation if validates else None

    def run(self) -> None:
        stage, name = self.settings, self.name
        best = [KeepBest(_MONITORS[stage.select])] if stage.select in _MONITORS else []
        checkpoints = Checkpoints(self._folder.checkpoints(name), minutes=stage.checkpoint_minutes)
        if isinstance(self._source, data.Stream):
            parts = zip(self._source.shares, self._source.pools, strict=True)
            mixed = [f"{share:.0%} {pool.name} ({len(pool):,} images)" for share, pool in parts]
            _log.info("Each batch is %s.", " and ".join(mixed))
        with self._only_its_layers(), terminal.progress(name.capitalize()) as tell:
            new_epochs = self.trainer.fit(
                self._source,
                batch_size=self._batch_size,
                epochs=stage.epochs,
                steps_per_epoch=self._steps,
                class_weight=self._class_weights(),
                validation_data=self._validation,
                validation_freq=[*range(stage.epochs, 0, -stage.validate_every)],
                callbacks=[*best, Monitor(tell, self._folder.tensorboard(name)), checkpoints],
                verbose=0,
            ).epoch
        self.history, self.has_trained = checkpoints.history, bool(new_epochs)
        if best:
            self.kept_epoch = int(best[0].get_state()["epoch"])

    def validation_scores(self) -> dict[str, float]:
        """The `accuracy` and, under PGD-20, the `robust_accuracy` of the epoch that was kept."""
        logs = self.history[self.kept_epoch - 1]
        return {
            name.removeprefix("val_"): logs[name] for name in _MONITORS.values() if name in logs
        }

    def _new_trainer(self, seed: int) -> Trainer:
        stage, decay = self.settings, self.settings.average_decay
        if stage.average_share is not None:
            decay = 1 - 1 / max(stage.average_share * self._steps * stage.epochs, 2)
        optional = {
            name: getattr(stage, name) for name in ("attack", "ramp", "weight_perturbation")
        }
        assert stage.trainer is not None
        trainer: Trainer = stage.trainer(
            models.encoder_of(self._model) if stage.trains == "encoder" else self._model,
            augment=stage.augment,
            label_smoothing=stage.label_smoothing,
            average_decay=decay,
            precision=stage.precision,
            synchronized=stage.synchronized,
            pixels="0-1",
            seed=seed,
            **{name: value for name, value in optional.items() if value is not None},
        )
        trainer.folder = self._folder.checkpoints(self.name)
        return trainer

    def _new_optimizer(self, rate: Any) -> keras.Optimizer:
        if self.settings.schedule is not None:
            rate = schedules.LearningRate(
                rate, self.settings.schedule, self._steps * self.settings.epochs
            )
        assert self.settings.optimizer is not None
        return self.settings.optimizer(learning_rate=rate)

    def _mixed(self, proxies: Sequence[Pool]) -> Pool | data.Stream:
        share = self.settings.real_share
        if not proxies and share not in (None, 1):
            raise InputError("This config trains on generated images too. Name them with --proxy.")
        if not proxies or share == 1:
            return self.pool
        if (count := self.settings.proxy_examples) is not None:
            if count > (least := min(map(len, proxies))):
                raise InputError(f"Stage.proxy_examples is {count:,}, but a proxy has {least:,}.")
            proxies = [proxy.shuffled().first(count) for proxy in proxies]
        share = _PAPERS_REAL_SHARE if share is None else share
        return data.mix(self.pool, list(proxies), share, self.settings.proxy_weights)

    def _class_weights(self) -> dict[int, float] | None:
        if not (self.settings.balance_classes and self.trainer.classifies):
            return None
        present, counts = np.unique(self.pool.require_labels(), return_counts=True)
        return dict(zip(present.tolist(), (counts.mean() / counts).tolist(), strict=True))

    @contextlib.contextmanager
    def _only_its_layers(self) -> Iterator[None]:
        """Freezes all but the last dense layer, if that is what the stage trains."""
        layers = all_layers(self._model) if self.settings.trains == "head" else []
        before = [layer.trainable for layer in layers]
        if layers:
            head = models.last_dense(self._model)
            for layer in layers:
                if head not in all_layers(layer):
                    layer.trainable = False
        try:
            yield
        finally:
            for layer, trainable in zip(layers, before, strict=True):
                layer.trainable = trainable


def _batch_size_for(pool: Pool) -> int:
    """A power of two from 16 to 512 that leaves an epoch about 100 steps, and fits in memory."""
    most = min(512, (1 << 22) / math.prod(pool.image_shape[:2]))
    return 1 << round(math.log2(max(min(len(pool) / 100, most), 16)))
