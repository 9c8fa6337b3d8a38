"""Measuring robustness: the suites, their verification, shifts and corruptions."""

from tf_robust.evaluation.measure import evaluate
from tf_robust.evaluation.results import Results, ThreatResult
from tf_robust.evaluation.subject import Subject
from tf_robust.evaluation.transfer import Source

__all__ = ["Results", "Source", "Subject", "ThreatResult", "evaluate"]
