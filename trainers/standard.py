"""Plain training."""

from tf_robust import losses
from tf_robust.batch import Batch
from tf_robust.rng import Rng
from tf_robust.trainers.base import Outcome, Trainer


class Standard(Trainer):
    """Minimises cross-entropy on the augmented images. It takes `Trainer`'s arguments."""

    def objective(self, batch: Batch, rng: Rng) -> Outcome:
        logits = self.network.training(batch.images, rng)
        return Outcome(losses.cross_entropy(logits, batch.targets), logits)
