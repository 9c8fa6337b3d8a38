"""Any classifier as a fast function from images in [0, 1] to logits."""

from tf_robust.network.classifier import Classifier
from tf_robust.network.convention import Convention
from tf_robust.network.logits import LogitsFn
from tf_robust.network.opened import OpenedModel
from tf_robust.network.passes import all_layers, seeded
from tf_robust.network.runner import Network, Runner
from tf_robust.network.scaling import on_unit_pixels, pixels_of

__all__ = [
    "Classifier",
    "Convention",
    "LogitsFn",
    "Network",
    "OpenedModel",
    "Runner",
    "all_layers",
    "on_unit_pixels",
    "pixels_of",
    "seeded",
]
