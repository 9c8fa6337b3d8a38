"""The names that `import tf_robust` offers."""

from tf_robust.attacks import FGSM, NFGSM, PGD, PatchPGD, WorstOfK
from tf_robust.data import load, mix
from tf_robust.evaluation import Results, attack
from tf_robust.ground.errors import InputError
from tf_robust.proxies import Sampler, rank
from tf_robust.recipes.jobs import generate, sweep, train
from tf_robust.report import write_report
from tf_robust.runs.certifying import certify
from tf_robust.runs.evaluating import evaluate
from tf_robust.runs.exporting import export
from tf_robust.runs.predicting import predict
from tf_robust.runs.run import Run
from tf_robust.runtime import Runtime, hardware
from tf_robust.schedules import Ramp
from tf_robust.threats import L1, L2, Linf, Patch, Spatial
from tf_robust.trainers import (
    MART,
    MEADA,
    TRADES,
    AnchoredEncoder,
    AnchoredMadry,
    FlowMatching,
    LinearProbe,
    Madry,
    NoiseConsistency,
    RoCL,
    Standard,
)

__all__ = [
    "FGSM",
    "L1",
    "L2",
    "MART",
    "MEADA",
    "NFGSM",
    "PGD",
    "TRADES",
    "AnchoredEncoder",
    "AnchoredMadry",
    "FlowMatching",
    "InputError",
    "LinearProbe",
    "Linf",
    "Madry",
    "NoiseConsistency",
    "Patch",
    "PatchPGD",
    "Ramp",
    "Results",
    "RoCL",
    "Run",
    "Runtime",
    "Sampler",
    "Spatial",
    "Standard",
    "WorstOfK",
    "attack",
    "certify",
    "evaluate",
    "export",
    "generate",
    "hardware",
    "load",
    "mix",
    "predict",
    "rank",
    "sweep",
    "train",
    "write_report",
]
