"""Examines a model without changing it, and refuses one that is no function of each image alone."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import scipy.stats
import tensorflow as tf

from tf_robust.ground.errors import InputError
from tf_robust.models.layouts import input_shape_of
from tf_robust.network import passes

_REMEDY = (
    "That happens when BatchNormalization, or a model that holds it, is called with training=True. "
    "Pass on the `training` argument of `call` instead, or leave it out."
)


def outputs_of(model: keras.Model, images: tf.Tensor) -> Any:
    """What `model` returns in inference. If that changes a weight, it is put back and refused."""
    weights = [w for w in model.non_trainable_weights if tf.as_dtype(w.dtype).is_floating]
    before = [tf.identity(weight.value) for weight in weights]
    with explained(model, images.shape[1:]):
        outputs = model(images, training=False)
    changed = [
        (weight, value)
        for weight, value in zip(weights, before, strict=True)
        if not np.array_equal(weight.numpy(), value.numpy(), equal_nan=True)
    ]
    for weight, value in changed:
        weight.assign(value)
    if changed:
        raise InputError(
            f"The model changes its weight {changed[0][0].path} whenever it is called, so its "
            f"answer for an image depends on the batch that the image is in. {_REMEDY}"
        )
    return outputs


def refuse_batch_dependence(
    logits_fn: Callable[[tf.Tensor], tf.Tensor], images: tf.Tensor, logits: tf.Tensor
) -> None:
    """Checks that the first of `images` keeps its `logits` among other images."""

    def gap(batch: tf.Tensor) -> float:
        return float(np.abs(logits_fn(batch)[0] - logits[0]).max())

    others = tf.concat([images[:1], 0.3 * images[1:] ** 2], 0)
    if not gap(others) > 1e-3 * np.abs(logits[0]).max() + 1e-6:
        return
    # A stochastic model differs on the same batch too, and by about as much.
    gaps = np.array([(gap(images), gap(others)) for _ in range(5)])
    if gaps[:, 1].min() > 3 * gaps[:, 0].max():
        raise InputError(
            "The model's answer for an image depends on the other images in its batch, so no "
            f"figure would describe it. {_REMEDY}"
        )


def is_untrained(model: keras.Model) -> bool:
    """Whether the last layer with a kernel is as its initialisers made it.

    Training moves a bias away from exactly zero at the first step.
    """
    with_kernel = [x for x in passes.all_layers(model) if hasattr(x, "kernel_initializer")]
    places = {id(weight): place for place, weight in enumerate(model.weights)}
    built = [layer for layer in with_kernel if layer.weights and id(layer.weights[0]) in places]
    if not built:
        return False
    last = max(built, key=lambda layer: places[id(layer.weights[0])])
    biases = last.weights[1:] or [w for w in model.weights if w.name in ("bias", "beta")]
    if not biases or any(bias.numpy().any() for bias in biases):
        return False
    kernel = last.weights[0].numpy()
    drawn = np.asarray(last.kernel_initializer(kernel.shape))
    samples = (each.ravel()[:4096] for each in (kernel, drawn))
    return bool(scipy.stats.ks_2samp(*samples, method="asymp").pvalue > 1e-5)


@contextlib.contextmanager
def explained(model: keras.Model, image_shape: Sequence[int]) -> Iterator[None]:
    """Turns the failure of `model` on images of a shape into one line."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, tf.errors.OpError) as error:
        declared = input_shape_of(model)
        lines = [line for line in str(error).splitlines() if line.strip()] or [repr(error)]
        cause = next((line for line in lines if not line.startswith("Exception enc")), lines[0])
        cause = cause.replace("\x1b[1m", "").replace("\x1b[0m", "").partition("<tf.Tensor")[0]
        raise InputError(
            f"The model{f', whose input has the shape {declared},' if declared else ''} does not "
            f"take images of shape {tuple(image_shape)}: {cause[:200]}"
        ) from error
