"""Flow matching (Lipman et al. 2023), which trains the generator of proxy data."""

from typing import Any

import keras
import tensorflow as tf

from tf_robust.ground import rows
from tf_robust.ground.batch import Batch
from tf_robust.ground.errors import InputError
from tf_robust.ground.rng import Rng
from tf_robust.network import Runner
from tf_robust.trainers.base import Outcome, Trainer

_LEAST_NOISE = 0.2
"""The loss's weight stops rising below this much noise."""


class FlowMatching(Trainer):
    """Teaches `model` to recover an image x in [-1, 1] from t·x + (1 - t)·noise.

    The loss is the squared error of the velocity that its answer implies, (x̂ - x) / (1 - t).

    Args:
        model: Takes the noisy image, t and the one-hot class, as `models.unet` does.
        label_dropout: The share of images whose class is hidden, which guidance needs.
        **options: As for `Trainer`. Samples will show whatever `augment` does.
    """

    classifies = False

    def __init__(self, model: keras.Model, *, label_dropout: float = 0.1, **options: Any) -> None:
        super().__init__(model, **options)
        self.label_dropout = label_dropout

    @property
    def class_count(self) -> int | None:
        return generator_shapes(self.model)[1] or None

    def make_network(self, image_shape: tuple[int, ...]) -> Runner:
        if (shape := generator_shapes(self.model)[0]) != image_shape:
            raise InputError(f"The generator makes images of shape {shape}, not {image_shape}.")
        return Runner(self.model, self.fast_dtype, synchronized=self.synchronized)

    def views(self, batch: Batch, rng: Rng) -> Batch:
        batch = super().views(batch, rng)
        count = tf.shape(batch.images)[0]
        # Most of the effort goes to noisy images, where shapes are decided.
        time = tf.sigmoid(1.2 * rng.normal([count, 1]) - 0.4)
        shown = rng.uniform([count, 1]) >= self.label_dropout
        return batch._replace(fixed=(rng.normal(tf.shape(batch.images)), time, shown))

    def objective(self, batch: Batch, rng: Rng) -> Outcome:
        return self._error(lambda inputs: self.network.training(inputs, rng), batch)

    def assess(self, batch: Batch, rng: Rng) -> Outcome:
        return self._error(self.network.frozen(), self.views(batch, rng))

    def _error(self, denoise: Any, batch: Batch) -> Outcome:
        noise, time, shown = batch.fixed
        clean, share = 2 * batch.images - 1, rows.spread(time, batch.images)
        label = time[:, :0]
        if self.class_count:
            label = tf.one_hot(batch.labels, self.class_count) * tf.cast(shown, tf.float32)
        error = denoise([share * clean + (1 - share) * noise, time, label]) - clean
        squared = tf.reduce_mean(tf.square(error), [1, 2, 3])
        return Outcome(squared / tf.square(tf.maximum(1 - time[:, 0], _LEAST_NOISE)))


def generator_shapes(model: keras.Model) -> tuple[tuple[int, ...], int]:
    """The shape of a generator's images, and its number of classes, which may be 0."""
    if len(getattr(model, "inputs", None) or ()) != 3:
        raise InputError(
            f"{model.name} is no generator: that takes a noisy image, a time and a class."
        )
    return tuple(model.inputs[0].shape[1:]), model.inputs[2].shape[1]
