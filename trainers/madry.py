"""Adversarial training (Madry et al. 2018)."""

from tf_robust import losses
from tf_robust.ground.batch import Batch
from tf_robust.ground.rng import Rng
from tf_robust.trainers.adversarial import AdversarialTrainer
from tf_robust.trainers.base import Outcome


class Madry(AdversarialTrainer):
    """Minimises CE(x′, y), where x′ is the attack's image."""

    def objective(self, batch: Batch, rng: Rng) -> Outcome:
        logits = self.network.training(batch.adversarial, rng)
        return Outcome(losses.cross_entropy(logits, batch.targets), adversarial_logits=logits)
