"""Trades robustness back for clean accuracy, by blending the weights before and after training.

A blend costs one validation, where each further point of a sweep would cost a whole run.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_robust.trainers.adversarial import AdversarialTrainer

_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
_REFINEMENTS = 2


class Blend(NamedTuple):
    """Validation accuracies of the model in which the hardened weights have this `share`."""

    share: float
    accuracy: float
    robust_accuracy: float


@dataclasses.dataclass(frozen=True)
class TradeOff:
    """The blends that were tried, from the original model to the hardened one.

    Attributes:
        max_clean_drop: The budget, in points of clean accuracy.
    """

    blends: Sequence[Blend]
    max_clean_drop: float

    @property
    def floor(self) -> float:
        """The least clean accuracy that the budget allows."""
        return self.blends[0].accuracy - self.max_clean_drop / 100

    @property
    def chosen(self) -> Blend:
        """The most robust blend within the budget. Of equals, it is the most accurate."""
        return max(filter(self.fits, self.blends), key=lambda b: (b.robust_accuracy, b.accuracy))

    def fits(self, blend: Blend) -> bool:
        return blend.accuracy >= self.floor - 1e-6

    def __str__(self) -> str:
        original, chosen = self.blends[0], self.chosen
        budget = f"within {self.max_clean_drop:g} points of the original's clean accuracy"
        if chosen.share == 0:
            return (
                f"No hardened model stays {budget} and is more robust, on the validation images. "
                "The run therefore keeps the original weights. Try a larger budget, a smaller "
                "radius or more images."
            )
        return (
            f"The most robust model {budget} has {chosen.share:.0%} of the hardened weights. On "
            f"the validation images, clean accuracy goes from {original.accuracy:.1%} to "
            f"{chosen.accuracy:.1%}, and accuracy under attack from "
            f"{original.robust_accuracy:.1%} to {chosen.robust_accuracy:.1%}."
        )


def stay_within(
    trainer: AdversarialTrainer, original: list[np.ndarray], validation: Any, max_clean_drop: float
) -> TradeOff:
    """Leaves the trainer's model with the most robust blend that fits the budget.

    Args:
        original: What the model's `get_weights()` gave before training.
        validation: Images that neither the original nor the hardened model has trained on.
        max_clean_drop: In points, such as 3.
    """
    model, hardened = trainer.model, trainer.model.get_weights()

    def hold(share: float) -> None:
        pairs = zip(original, hardened, strict=True)
        model.set_weights(
            [(1 - share) * a + share * b if b.dtype.kind == "f" else b for a, b in pairs]
        )

    def score(share: float) -> Blend:
        hold(share)
        found = trainer.evaluate(validation, verbose=0)
        return Blend(share, float(found["accuracy"]), float(found["robust_accuracy"]))

    found = TradeOff(list(map(score, _SHARES)), max_clean_drop)
    for _ in range(_REFINEMENTS):
        # The budget runs out somewhere between the chosen blend and the next.
        beyond = [blend for blend in found.blends if blend.share > found.chosen.share]
        if not beyond or found.fits(beyond[0]):
            break
        between = score((found.chosen.share + beyond[0].share) / 2)
        found = TradeOff(sorted([*found.blends, between]), max_clean_drop)
    hold(found.chosen.share)
    return found
