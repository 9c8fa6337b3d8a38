"""The `keras.Model` subclasses that train a network: one step, and an objective apiece."""

from tf_robust.trainers.adversarial import AdversarialTrainer
from tf_robust.trainers.anchored import AnchoredEncoder, AnchoredMadry
from tf_robust.trainers.base import Outcome, Trainer
from tf_robust.trainers.checkpoints import Checkpoints
from tf_robust.trainers.flow import FlowMatching
from tf_robust.trainers.linear import LinearProbe
from tf_robust.trainers.madry import Madry
from tf_robust.trainers.mart import MART
from tf_robust.trainers.me_ada import MEADA
from tf_robust.trainers.noise import NoiseConsistency
from tf_robust.trainers.par import PAR
from tf_robust.trainers.rocl import RoCL
from tf_robust.trainers.selection import KeepBest
from tf_robust.trainers.self_supervised import SelfSupervisedMadry
from tf_robust.trainers.standard import Standard
from tf_robust.trainers.trades import TRADES

OBJECTIVES = (
    Standard,
    Madry,
    TRADES,
    MART,
    AnchoredMadry,
    AnchoredEncoder,
    MEADA,
    PAR,
    RoCL,
    LinearProbe,
    SelfSupervisedMadry,
    FlowMatching,
    NoiseConsistency,
)

__all__ = [
    "MART",
    "MEADA",
    "OBJECTIVES",
    "PAR",
    "TRADES",
    "AdversarialTrainer",
    "AnchoredEncoder",
    "AnchoredMadry",
    "Checkpoints",
    "FlowMatching",
    "KeepBest",
    "LinearProbe",
    "Madry",
    "NoiseConsistency",
    "Outcome",
    "RoCL",
    "SelfSupervisedMadry",
    "Standard",
    "Trainer",
]
