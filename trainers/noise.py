"""Training for randomised smoothing, whose guarantee `certify` computes."""

from typing import Any

import keras
import tensorflow as tf

from tf_robust import losses
from tf_robust.attacks.pgd import PGD
from tf_robust.augment.voting import check_sigma
from tf_robust.ground.batch import Batch
from tf_robust.ground.errors import InputError
from tf_robust.ground.rng import Rng
from tf_robust.schedules import Ramp
from tf_robust.trainers.base import Outcome, Trainer


class NoiseConsistency(Trainer):
    """Teaches a model to give one answer under Gaussian noise (Jeong and Shin 2020).

    The loss is the mean cross-entropy of several noisy copies of an image, plus their divergence
    from their mean prediction, plus the entropy of that mean. The accuracy that it logs is the
    accuracy on one noisy copy.

    Args:
        sigma: The noise's standard deviation, with pixels in [0, 1]. Certify with the same one.
        copies: How many noisy copies of each image a step sees.
        weight: That of the divergence. More buys larger radii with clean accuracy.
        entropy_weight: That of the entropy.
        attack: An ℓ2 `PGD` that first moves the image against the mean prediction, which makes
            this SmoothAdv (Salman et al. 2019).
        ramp: Raises the divergence's weight, and the attack's ε, gradually at the start.
        **options: As for `Trainer`.
    """

    def __init__(
        self,
        model: keras.Model,
        sigma: float = 0.25,
        *,
        copies: int = 2,
        weight: float = 10.0,
        entropy_weight: float = 0.5,
        attack: PGD | None = None,
        ramp: Ramp | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        check_sigma(sigma)
        if copies < 1:
            raise InputError(f"NoiseConsistency needs at least one copy, not {copies}.")
        if not isinstance(attack, PGD | None):
            raise InputError(
                "Smoothing certifies an ℓ2 radius only, so NoiseConsistency takes no attack or "
                f"one like PGD(L2(0.5)), not {attack!r}. For other threats use --gin_file=madry."
            )
        self.sigma, self.copies, self.attack, self.ramp = sigma, copies, attack, ramp
        self.weight, self.entropy_weight = weight, entropy_weight

    def views(self, batch: Batch, rng: Rng) -> Batch:
        """The noise is drawn once, so that the attack and the loss meet the same."""
        batch = super().views(batch, rng)
        noise = (self.sigma * rng.normal(tf.shape(batch.images)) for _ in range(self.copies))
        return batch._replace(fixed=tuple(noise))

    def perturb(self, batch: Batch, rng: Rng) -> Batch:
        if self.attack is None:
            return batch
        logits_fn = self.network.frozen()

        def loss_fn(images: tf.Tensor) -> tf.Tensor:
            each = tf.split(logits_fn(_noisy(images, batch)), self.copies)
            return losses.log_odds_of_error(losses.mean_prediction(each), batch.labels)

        schedule = self.ramp.at(batch.progress, self.attack.steps) if self.ramp else {}
        attacked = self.attack(loss_fn, batch.images, rng, **schedule)
        return batch._replace(adversarial=attacked.images, nan_share=attacked.nan_share)

    def objective(self, batch: Batch, rng: Rng) -> Outcome:
        images = batch.images if batch.adversarial is None else batch.adversarial
        logits = tf.split(self.network.training(_noisy(images, batch), rng), self.copies)
        mean = losses.mean_prediction(logits)
        weight = self.weight * (self.ramp.at(batch.progress, 1)["scale"] if self.ramp else 1)
        terms = [
            losses.cross_entropy(each, batch.targets) + weight * losses.kl_divergence(mean, each)
            for each in logits
        ]
        loss = tf.add_n(terms) / self.copies + self.entropy_weight * losses.entropy(mean)
        return Outcome(loss, logits[0])

    def assess(self, batch: Batch, rng: Rng) -> Outcome:
        noise = self.sigma * rng.normal(tf.shape(batch.images))
        return super().assess(batch._replace(images=batch.images + noise), rng)


def _noisy(images: tf.Tensor, batch: Batch) -> tf.Tensor:
    return tf.concat([images + noise for noise in batch.fixed], 0)
