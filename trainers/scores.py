"""The running means that training and validation log."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_robust.ground.batch import Batch
from tf_robust.trainers import replicas


class Scores:
    """`loss`, `accuracy` on clean images and `robust_accuracy` on attacked ones.

    Each is a mean over examples, so replicas with uneven batches count correctly. Only those
    that an objective supplies are logged.
    """

    def __init__(self) -> None:
        names = ("loss", "accuracy", "robust_accuracy")
        self._means = {name: keras.metrics.Mean(name=name) for name in names}
        self._nan = keras.metrics.Mean(name="nan_share")
        self._extra: list[keras.Metric] = []

    @property
    def metrics(self) -> list[keras.Metric]:
        return [*self._means.values(), self._nan, *self._extra]

    def set_extra(self, metrics: Sequence[Any]) -> None:
        """Adds Keras metrics of labels and logits."""
        self._extra = [keras.metrics.get(m) for m in metrics if m not in ("accuracy", "acc")]

    def update(
        self,
        batch: Batch,
        losses: tf.Tensor,
        logits: tf.Tensor | None,
        adversarial_logits: tf.Tensor | None,
    ) -> dict[str, tf.Tensor]:
        """Counts a batch, and returns the step's logs."""
        values, correct = {"loss": losses}, tf.constant(True)
        # An image that is wrong as it stands is not robust, whatever the attack made of it.
        for name, scores in (("accuracy", logits), ("robust_accuracy", adversarial_logits)):
            if scores is not None:
                correct &= tf.argmax(scores, -1, tf.int32) == batch.labels
                values[name] = tf.cast(correct, tf.float32)
        for name, value in values.items():
            self._means[name].update_state(value)
        if batch.nan_share is not None:
            self._nan.update_state(batch.nan_share)
        for metric in self._extra:
            metric.update_state(batch.labels, adversarial_logits if logits is None else logits)
        logged = [*(self._means[name] for name in values), *self._extra]
        return {metric.name: replicas.as_log(metric.result()) for metric in logged}

    def results(self) -> dict[str, Any]:
        used = [mean for mean in self._means.values() if mean.count.numpy() > 0]
        return {metric.name: float(metric.result()) for metric in (*used, *self._extra)}

    def count(self) -> int:
        """The number of examples since the last reset."""
        return round(float(self._means["loss"].count.numpy()))

    def nan_share(self) -> float:
        return float(self._nan.result())
