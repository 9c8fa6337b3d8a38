"""Values that change over the course of training."""

from tf_robust.schedules.ramp import Ramp
from tf_robust.schedules.shapes import (
    LearningRate,
    Schedule,
    cosine,
    piecewise,
    step_decay,
    triangle,
)

__all__ = ["LearningRate", "Ramp", "Schedule", "cosine", "piecewise", "step_decay", "triangle"]
