"""Threat models: what an attacker may do to an image."""

from tf_robust.threats.balls import L1, L2, Ball, Linf, finite, room
from tf_robust.threats.base import Threat
from tf_robust.threats.patch import Patch
from tf_robust.threats.reading import from_dict, number, parse
from tf_robust.threats.spatial import Spatial

__all__ = [
    "L1",
    "L2",
    "Ball",
    "Linf",
    "Patch",
    "Spatial",
    "Threat",
    "finite",
    "from_dict",
    "number",
    "parse",
    "room",
]
