"""Attacks: PGD for training, and annealed PGD and the parts of AutoAttack for evaluation."""

from tf_robust.attacks.annealed import Annealed
from tf_robust.attacks.apgd import make_apgd
from tf_robust.attacks.fab import FAB
from tf_robust.attacks.pgd import FGSM, NFGSM, PGD
from tf_robust.attacks.search import Search
from tf_robust.attacks.square import make_square
from tf_robust.attacks.training import PatchPGD, WorstOfK

__all__ = [
    "FAB",
    "FGSM",
    "NFGSM",
    "PGD",
    "Annealed",
    "PatchPGD",
    "Search",
    "WorstOfK",
    "make_apgd",
    "make_square",
]
