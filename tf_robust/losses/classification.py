"""Losses on logits, one value an example. None of them clips or passes through probabilities."""

from collections.abc import Sequence

import tensorflow as tf


def cross_entropy(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """`targets` holds a distribution over the classes for each example."""
    return -tf.reduce_sum(targets * tf.nn.log_softmax(logits), axis=-1)


def kl_divergence(logits: tf.Tensor, other_logits: tf.Tensor) -> tf.Tensor:
    """KL(softmax(logits) ‖ softmax(other_logits)), differentiable in both."""
    log_p = tf.nn.log_softmax(logits)
    return tf.reduce_sum(tf.exp(log_p) * (log_p - tf.nn.log_softmax(other_logits)), axis=-1)


def entropy(logits: tf.Tensor) -> tf.Tensor:
    """-Σ p·ln p of the softmax."""
    return cross_entropy(logits, tf.nn.softmax(logits))


def margin(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The best wrong logit minus the true one: positive where the example is misclassified."""
    return tf.reduce_max(wrong_logits(logits, labels), axis=-1) - pick(logits, labels)


def log_odds_of_error(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """ln((1 - p) / p) for the true class's probability p, which is what attacks climb.

    Cross-entropy is the softplus of this, so both have gradients of the same direction, but
    this one's does not round to zero on a confident model.
    """
    return tf.reduce_logsumexp(wrong_logits(logits, labels), axis=-1) - pick(logits, labels)


def wrong_logits(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """`logits`, with the true class's pushed out of reach."""
    return logits + tf.one_hot(labels, logits.shape[-1], -1e30, 0.0)


def pick(logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    """Each example's logit for its entry in `classes`."""
    return tf.reduce_sum(logits * tf.one_hot(classes, logits.shape[-1]), axis=-1)


def mean_prediction(logits: Sequence[tf.Tensor]) -> tf.Tensor:
    """Logits whose softmax is the mean of those of several `logits`."""
    if len(logits) == 1:
        return logits[0]
    return tf.reduce_logsumexp(tf.nn.log_softmax(tf.stack(logits)), axis=0)


def jensen_shannon(logits: Sequence[tf.Tensor]) -> tf.Tensor:
    """The mean divergence of several predictions from their mean."""
    middle = mean_prediction(logits)
    return tf.add_n([kl_divergence(each, middle) for each in logits]) / len(logits)
