"""Threat models: what an attacker may do to an image."""

from tf_robust.threats.balls import L1, L2, Linf, Threat, finite, parse, room

__all__ = ["L1", "L2", "Linf", "Threat", "finite", "parse", "room"]
