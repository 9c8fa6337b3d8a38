"""Losses that return one value for each example."""

from tf_robust.losses.classification import (
    cross_entropy,
    entropy,
    jensen_shannon,
    kl_divergence,
    log_odds_of_error,
    margin,
    mean_prediction,
    pick,
    wrong_logits,
)

__all__ = [
    "cross_entropy",
    "entropy",
    "jensen_shannon",
    "kl_divergence",
    "log_odds_of_error",
    "margin",
    "mean_prediction",
    "pick",
    "wrong_logits",
]
