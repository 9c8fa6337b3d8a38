"""Robust contrastive learning (Kim et al. 2020), and SimCLR and SupCon as settings of it."""

from typing import Any

import keras
import tensorflow as tf

from tf_robust import models
from tf_robust.attacks.instance import instance_loss
from tf_robust.attacks.training import AttackLike, as_attack, parts
from tf_robust.augment import SimCLRViews
from tf_robust.ground.batch import Batch
from tf_robust.ground.errors import InputError
from tf_robust.ground.rng import Rng
from tf_robust.losses.contrastive import Contrastive, Embedded, unit
from tf_robust.network import logits
from tf_robust.schedules import Ramp
from tf_robust.trainers import replicas
from tf_robust.trainers.base import Outcome, Trainer
from tf_robust.trainers.feed import Feed


class RoCL(Trainer):
    """Trains an encoder without labels: two views of an image and an attacked one should agree.

    Args:
        model: From images to features. `models.encoder_of` cuts one from a classifier.
        attack: Perturbs the first view. With None, this is SimCLR.
        augment: Draws each view. By default SimCLR's augmentation.
        formula: "code" or "paper", which `Contrastive` describes.
        adversarial_weight: The paper's λ.
        supervised: Count images of one class as positives too. It needs labels, and no attack.
        projector_sizes: The widths of the dense layers between the features and the loss.
        **options: As for `Trainer`.

    Attributes:
        projector: Those layers, once built.
    """

    classifies = False

    def __init__(
        self,
        model: keras.Model,
        attack: AttackLike | None = None,
        *,
        augment: Any = SimCLRViews(),  # noqa: B008 - frozen
        temperature: float = 0.5,
        formula: str = "code",
        adversarial_weight: float = 1 / 256,
        supervised: bool = False,
        projector_sizes: tuple[int, int] = (2048, 128),
        ramp: Ramp | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, augment=augment, **options)
        if supervised and attack is not None:
            raise InputError("Supervised contrastive learning takes no attack.")
        if not self.augment.steps:
            raise InputError(
                "Contrastive learning needs an augmentation that makes two views differ."
            )
        self.attack = None if attack is None else as_attack(attack)
        self.ramp, self.supervised = ramp, supervised
        self.contrastive = Contrastive(temperature, formula)
        self.adversarial_weight = adversarial_weight
        self.projector = models.projector(*projector_sizes)

    def whole_model(self, image_shape: tuple[int, ...]) -> keras.Model:
        for part in parts(self.attack) if self.attack else ():
            part.threat.check_fits(image_shape)
        if logits.are_probabilities(
            self.model(logits.probe_images(image_shape)).numpy().reshape(4, -1)
        ):
            raise InputError(
                "RoCL trains an encoder, not a classifier. Pass models.encoder_of(model)."
            )
        return keras.Sequential(
            [keras.Input(image_shape), self.model, self.projector], name="embedder"
        )

    def prepare(self, feed: Feed, epochs: int) -> None:
        super().prepare(feed, epochs)
        pools = feed.pools()
        if min(feed.batch_size, *map(len, pools)) < 2:
            raise InputError(
                "Contrastive learning needs other images as negatives: a batch of 2 or more."
            )
        for pool in pools if self.supervised else ():
            pool.require_labels()

    def views(self, batch: Batch, rng: Rng) -> Batch:
        first, second = self.augment(batch, rng), self.augment(batch, rng)
        batch = first._replace(views=(second.images,))
        if self.attack is None:
            return batch
        # Gathering across replicas has to happen here, outside the compiled attack.
        fixed = unit(self.network.frozen()(tf.concat([first.images, second.images], 0)))
        return batch._replace(fixed=tuple(map(across_replicas, tf.split(fixed, 2))))

    def perturb(self, batch: Batch, rng: Rng) -> Batch:
        if self.attack is None:
            return batch
        loss_fn = instance_loss(self.network.frozen(), self.contrastive, *batch.fixed)
        schedule = self.ramp.at(batch.progress, self.attack.steps) if self.ramp else {}
        attacked = self.attack(loss_fn, batch.images, rng, **schedule)
        return batch._replace(adversarial=attacked.images, nan_share=attacked.nan_share)

    def objective(self, batch: Batch, rng: Rng) -> Outcome:
        images = [batch.images, *batch.views, *([batch.adversarial] if self.attack else [])]
        embeddings = unit(self.network.training(tf.concat(images, 0), rng))
        views = list(map(across_replicas, tf.split(embeddings, len(images))))
        if self.attack is None:
            labels = across_replicas(tf.cast(batch.labels, tf.float32)) if self.supervised else None
            return Outcome(self.contrastive.symmetric(views, labels))
        regulariser = self.adversarial_weight * self.contrastive.regulariser(*views)
        return Outcome(self.contrastive.main(*views) + regulariser)

    def assess(self, batch: Batch, rng: Rng) -> Outcome:
        views = [self.augment(batch, rng).images for _ in range(2)]
        embeddings = [unit(self.network.frozen()(view)) for view in views]
        return Outcome(self.contrastive.symmetric([Embedded(z, z) for z in embeddings]))


def across_replicas(values: tf.Tensor) -> Embedded:
    return Embedded(values, *replicas.gather(values))
