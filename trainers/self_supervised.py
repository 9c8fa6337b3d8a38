"""RoCL's finetuning with adversarial training and self-supervision."""

from typing import Any

import keras
import tensorflow as tf

from tf_robust import losses, models
from tf_robust.attacks.training import AttackLike
from tf_robust.ground.batch import Batch
from tf_robust.ground.rng import Rng
from tf_robust.losses.contrastive import Contrastive, unit
from tf_robust.network import logits
from tf_robust.trainers.adversarial import AdversarialTrainer
from tf_robust.trainers.base import Outcome
from tf_robust.trainers.rocl import across_replicas


class SelfSupervisedMadry(AdversarialTrainer):
    """Cross-entropy over two views and an attacked one, plus SimCLR's loss between the views.

    Args:
        contrastive_weight: The weight of SimCLR's loss.
        **options: As for `AdversarialTrainer`. `augment` draws the views.

    Attributes:
        projector: As in `RoCL`. Assign a pretrained one before training to go on from it.
    """

    def __init__(
        self,
        model: keras.Model,
        attack: AttackLike,
        *,
        contrastive_weight: float = 1.0,
        temperature: float = 0.5,
        **options: Any,
    ) -> None:
        super().__init__(model, attack, **options)
        self.contrastive, self.contrastive_weight = Contrastive(temperature), contrastive_weight
        self.projector = models.projector()

    def build_objective(self, image_shape: tuple[int, ...]) -> None:
        super().build_objective(image_shape)
        forward = self.network.frozen_with_input_of(models.last_dense(self.model))
        self.projector(forward(logits.probe_images(image_shape))[1])

    def views(self, batch: Batch, rng: Rng) -> Batch:
        return self.augment(batch, rng)._replace(views=(self.augment(batch, rng).images,))

    def objective(self, batch: Batch, rng: Rng) -> Outcome:
        images = tf.concat([batch.images, *batch.views, batch.adversarial], 0)
        scores, features = self.network.training_with_input_of(
            models.last_dense(self.model), images, rng
        )
        scores = tf.split(scores, 3)
        views = [across_replicas(unit(self.projector(part))) for part in tf.split(features, 3)[:2]]
        entropy = tf.add_n([losses.cross_entropy(part, batch.targets) for part in scores]) / 3
        loss = entropy + self.contrastive_weight * self.contrastive.symmetric(views)
        return Outcome(loss, scores[0], scores[2])
