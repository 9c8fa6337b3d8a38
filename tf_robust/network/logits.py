"""Recovers logits from a model that ends in a softmax or a sigmoid.

A saturated probability has no gradient, so a model attacked through one looks robust.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

LogitsFn = Callable[[tf.Tensor], tf.Tensor]
"""From float32 images in [0, 1] to float32 logits, two or more an image."""

_HEADS = ("Softmax", "Sigmoid", "LogSoftmax")
_TRANSPARENT = ("Identity", "Cast")


def probe_images(shape: tuple[int, ...], count: int = 4) -> tf.Tensor:
    """Fixed noise of rising brightness, for finding out how a model behaves."""
    noise = np.random.default_rng(0).random((count, *shape), np.float32)
    return tf.constant(noise * np.linspace(0.2, 1, count, dtype=np.float32).reshape(-1, 1, 1, 1))


def are_probabilities(outputs: np.ndarray) -> bool:
    """Whether each row of `outputs` is a distribution over two or more classes."""
    outputs = outputs.astype(np.float32)
    return bool(outputs.shape[-1] > 1 and outputs.min() >= 0) and np.allclose(
        outputs.sum(-1), 1, atol=1e-2
    )


def behind_head(outputs: tf.Tensor) -> tf.Tensor | None:
    """The tensor that a final softmax or sigmoid made `outputs` from, if there is one."""
    if not tf.is_symbolic_tensor(outputs):
        return getattr(outputs, "_keras_logits", None)
    operation = outputs.op
    while operation.type in _TRANSPARENT:
        operation = operation.inputs[0].op
    return operation.inputs[0] if operation.type in _HEADS else None


def as_logits(outputs: tf.Tensor, *, probabilities: bool) -> tf.Tensor:
    """Logits for a model's `outputs`. A single output becomes the second of two classes."""
    logits = behind_head(outputs)
    if logits is None:
        logits = tf.cast(outputs, tf.float32)
        if probabilities:
            logits = tf.math.log(logits + 1e-37)
    logits = tf.cast(logits, tf.float32)
    return tf.pad(logits, [[0, 0], [1, 0]]) if logits.shape[-1] == 1 else logits
