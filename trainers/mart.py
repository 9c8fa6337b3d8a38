"""Misclassification-aware adversarial training (Wang et al. 2020)."""

from typing import Any

import keras
import tensorflow as tf

from tf_robust import losses
from tf_robust.attacks.training import AttackLike
from tf_robust.ground.batch import Batch
from tf_robust.ground.rng import Rng
from tf_robust.trainers.adversarial import AdversarialTrainer
from tf_robust.trainers.base import Outcome


class MART(AdversarialTrainer):
    """Minimises CE(x′, y) - ln(1 - max p_wrong(x′)) + weight · (1 - p_y(x)) · KL(p(x) ‖ p(x′))."""

    def __init__(
        self, model: keras.Model, attack: AttackLike, *, weight: float = 6.0, **options: Any
    ) -> None:
        super().__init__(model, attack, **options)
        self.weight = weight

    def objective(self, batch: Batch, rng: Rng) -> Outcome:
        clean = self.network.training(batch.images, rng)
        attacked = self.network.training(batch.adversarial, rng)
        rival = tf.argmax(losses.wrong_logits(attacked, batch.labels), -1)
        # -ln(1 - p) is the softplus of p's log-odds.
        boost = tf.nn.softplus(-losses.log_odds_of_error(attacked, rival))
        doubt = 1 - losses.pick(tf.nn.softmax(clean), batch.labels)
        divergence = self.weight * doubt * losses.kl_divergence(clean, attacked)
        loss = losses.cross_entropy(attacked, batch.targets) + boost + divergence
        return Outcome(loss, clean, attacked)
