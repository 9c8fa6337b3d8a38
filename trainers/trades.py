"""TRADES (Zhang et al. 2019)."""

import dataclasses
from typing import Any

import keras

from tf_robust import losses
from tf_robust.attacks.pgd import PGD, LossFn
from tf_robust.attacks.training import AttackLike, as_attack, parts
from tf_robust.ground.batch import Batch
from tf_robust.ground.rng import Rng
from tf_robust.network import LogitsFn
from tf_robust.trainers.adversarial import AdversarialTrainer
from tf_robust.trainers.base import Outcome

_LEAST_NOISE = 0.05


class TRADES(AdversarialTrainer):
    """Minimises CE(x, y) + weight · KL(p(x) ‖ p(x′)).

    Args:
        weight: More buys robustness with clean accuracy.
        attack_divergence: Have x′ maximise the divergence, as in the paper. Otherwise it
            maximises cross-entropy, which gets further in a few steps.
        **options: As for `AdversarialTrainer`.
    """

    def __init__(
        self,
        model: keras.Model,
        attack: AttackLike,
        *,
        weight: float = 6.0,
        attack_divergence: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(model, attack, **options)
        self.weight, self.attack_divergence = weight, attack_divergence
        if attack_divergence:
            # The divergence is flat at the clean image, so the attack has to start off it.
            self.attack = as_attack(
                [
                    dataclasses.replace(part, noise=max(part.noise, _LEAST_NOISE))
                    if isinstance(part, PGD)
                    else part
                    for part in parts(self.attack)
                ]
            )

    def attack_loss(self, logits_fn: LogitsFn, batch: Batch) -> LossFn:
        if not self.attack_divergence:
            return super().attack_loss(logits_fn, batch)
        clean = logits_fn(batch.images)
        return lambda images: losses.kl_divergence(clean, logits_fn(images))

    def objective(self, batch: Batch, rng: Rng) -> Outcome:
        clean = self.network.training(batch.images, rng)
        attacked = self.network.training(batch.adversarial, rng)
        divergence = losses.kl_divergence(clean, attacked)
        loss = losses.cross_entropy(clean, batch.targets) + self.weight * divergence
        return Outcome(loss, clean, attacked)
