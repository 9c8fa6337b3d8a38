"""Optimizers that the papers use and Keras lacks, or defines differently."""

from tf_robust.optimizers.muon import Muon
from tf_robust.optimizers.sgd import LARS, SGD

__all__ = ["LARS", "SGD", "Muon"]
