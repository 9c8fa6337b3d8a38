"""Training without an attack."""

from typing import Any

import keras
import tensorflow as tf

from tf_robust import losses
from tf_robust.augment import Chain
from tf_robust.ground.batch import Batch
from tf_robust.ground.rng import Rng
from tf_robust.trainers.base import Outcome, Trainer


class Standard(Trainer):
    """Minimises cross-entropy, and with `consistency` AugMix's Jensen–Shannon term too.

    Args:
        consistency: An augmentation. Two draws of it should be classified as the image is.
        consistency_weight: The weight of that term.
        **options: As for `Trainer`.
    """

    def __init__(
        self,
        model: keras.Model,
        *,
        consistency: Any = None,
        consistency_weight: float = 12.0,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.consistency, self.consistency_weight = Chain(consistency), consistency_weight

    @property
    def augmentations_compile(self) -> bool:
        return super().augmentations_compile and self.consistency.compilable

    def views(self, batch: Batch, rng: Rng) -> Batch:
        batch = super().views(batch, rng)
        draws = 2 if self.consistency.steps else 0
        return batch._replace(
            views=tuple(self.consistency(batch, rng).images for _ in range(draws))
        )

    def objective(self, batch: Batch, rng: Rng) -> Outcome:
        images = [batch.images, *batch.views]
        logits = tf.split(self.network.training(tf.concat(images, 0), rng), len(images))
        loss = losses.cross_entropy(logits[0], batch.targets)
        if batch.views:
            loss += self.consistency_weight * losses.jensen_shannon(logits)
        return Outcome(loss, logits[0])
