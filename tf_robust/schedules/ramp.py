"""The schedule of an attack's strength."""

import dataclasses
from typing import Any

import tensorflow as tf

from tf_robust.ground.errors import InputError
from tf_robust.schedules.shapes import piecewise


@dataclasses.dataclass(frozen=True)
class Ramp:
    """A gentle start for adversarial training, which can stall at chance under the full attack.

    Attributes:
        share: The share of training over which ε rises.
        start: ε at the first step, as a share of the whole.
        steps: The number of attack steps meanwhile, if fewer than usual.
    """

    share: float = 0.4
    start: float = 0.0
    steps: int | None = None

    def __post_init__(self) -> None:
        if not (0 < self.share <= 1 and 0 <= self.start <= 1):
            raise InputError(f"A ramp's share and start lie between 0 and 1, unlike {self}.")

    def at(self, progress: tf.Tensor, full_steps: int) -> dict[str, Any]:
        """The `scale` and `steps` to give `PGD`."""
        scale = piecewise([(0, self.start), (self.share, 1)])(progress)
        if self.steps is None:
            return {"scale": scale}
        steps = tf.where(progress < self.share, min(self.steps, full_steps), full_steps)
        return {"scale": scale, "steps": steps}
