"""Measuring robustness: the suites, their verification, shifts and corruptions."""

from tf_robust.evaluation.crafting import attack
from tf_robust.evaluation.measure import evaluate
from tf_robust.evaluation.results import Results, ThreatResult
from tf_robust.evaluation.transfer import Surrogate

__all__ = ["Results", "Surrogate", "ThreatResult", "attack", "evaluate"]
