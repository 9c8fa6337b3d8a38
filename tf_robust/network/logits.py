"""Finds a model's class scores among its outputs, and recovers logits from probabilities.

A saturated probability has no gradient, so a model attacked through one looks robust.
"""

import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_robust.ground.errors import InputError

LogitsFn = Callable[[tf.Tensor], tf.Tensor]
"""From float32 images in [0, 1] to float32 logits, two or more an image."""

PRODUCTS = ("MatMul", "BatchMatMulV2", "Einsum", "Conv2D", "Conv", "DepthwiseConv2dNative")
"""The operations that apply a layer's weights."""

_HEADS = ("Softmax", "Sigmoid", "LogSoftmax")
_TRANSPARENT = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "EnsureShape")
_BOUNDED = ("Softmax", "Sigmoid", "Tanh", "Relu6", "ClipByValue", "Minimum")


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


def scores_index(outputs: Any) -> int:
    """Which of a model's flattened `outputs` on some images holds its class scores."""
    paths = keras.tree.flatten_with_path(outputs)
    names = ["/".join(map(str, path)).lower() for path, _ in paths]
    vectors = {
        index: np.asarray(value)
        for index, (_, value) in enumerate(paths)
        if tf.is_tensor(value) and value.dtype.is_floating and value.shape.rank == 2
    }
    shapes = keras.tree.map_structure(lambda value: tuple(np.shape(value)[1:]), outputs)
    if not vectors:
        raise InputError(
            f"The model must return one vector an image, not {shapes}. To train a backbone, "
            "add --new_head."
        )
    raw = [index for index in vectors if "logit" in names[index]]
    distributions = [index for index, value in vectors.items() if are_probabilities(value)]
    if len(raw) == len(distributions) == 1:
        # Probabilities that were adjusted after the logits are the model's last word.
        first, last = vectors[raw[0]], vectors[distributions[0]]
        if first.shape == last.shape and not same_answers(first, last):
            return distributions[0]
    named = [index for index in vectors if re.search("prob|pred|score|class", names[index])]
    for found in (list(vectors), raw, distributions, named):
        if len(found) == 1:
            return found[0]
    raise InputError(
        f"The model has several outputs that could be its class scores: {shapes}. Have it return "
        "just one, or a dict in which the right one is called `logits`."
    )


def same_answers(logits: np.ndarray, scores: np.ndarray) -> bool:
    """Whether the class that `logits` choose has the highest of `scores`, up to rounding."""
    scores = scores.astype(np.float32)
    chosen = scores[np.arange(len(scores)), logits.argmax(1)]
    return not (chosen < scores.max(1) - 0.02 * np.abs(scores).max(1)).any()


def in_unit_range(outputs: np.ndarray) -> bool:
    return bool(outputs.min() >= 0 and outputs.max() <= 1)


def is_squashed(output: tf.Tensor) -> bool:
    """Whether every path from the weights to a traced `output` passes a function with bounds.

    That tells a probability, such as the mean of two sigmoids, from a logit that lies in [0, 1].
    """
    pending, seen = [output.op], set()
    while pending:
        operation = pending.pop()
        if operation.type in PRODUCTS or operation.type == "Placeholder":
            return False
        if operation not in seen and operation.type not in _BOUNDED:
            seen.add(operation)
            # Scalars and sizes carry nothing of the images.
            pending += [x.op for x in operation.inputs if x.dtype.is_floating and x.shape.rank != 0]
    return True


def behind_head(outputs: tf.Tensor) -> tf.Tensor | None:
    """The tensor that a final softmax or sigmoid made `outputs` from, if there is one.

    It may have further axes of size one, where the model flattens what the head returns.
    """
    width = outputs.shape[-1]
    if not tf.is_symbolic_tensor(outputs):
        behind = getattr(outputs, "_keras_logits", None)
        # A softmax over one output is always 1, whatever lies behind it.
        if width == 1 and behind is not None and not np.allclose(tf.sigmoid(behind), outputs):
            return None
        return behind
    operation = outputs.op
    while operation.type in _TRANSPARENT:
        operation = operation.inputs[0].op
    if operation.type not in _HEADS:
        return None
    behind = operation.inputs[0]
    over_classes = operation.type == "Sigmoid" or behind.shape[-1] == width != 1
    return behind if over_classes else None


def as_logits(outputs: tf.Tensor, *, probabilities: bool) -> tf.Tensor:
    """Logits for a model's `outputs`. A single output becomes the second of two classes."""
    width, behind = outputs.shape[-1], behind_head(outputs)
    logits = tf.cast(outputs if behind is None else behind, tf.float32)
    if logits.shape.rank != 2 or logits.shape[-1] != width:
        logits = tf.reshape(logits, [-1, width])
    if behind is None and probabilities:
        return tf.math.log(tf.maximum(both_classes(logits), 0.0) + 1e-37)
    return tf.pad(logits, [[0, 0], [1, 0]]) if width == 1 else logits


def both_classes(probabilities: tf.Tensor) -> tf.Tensor:
    """Puts the probability of class 0 beside a single one of class 1. Others stay as they are."""
    single = probabilities.shape[-1] == 1
    return tf.concat([1 - probabilities, probabilities], -1) if single else probabilities
