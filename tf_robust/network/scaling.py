"""Infers the pixels that a model expects from the model itself, without labels."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_robust import models
from tf_robust.models.pixels import converter_of
from tf_robust.network import logits, passes, probing
from tf_robust.network.foreign import Foreign

_FAINT = 0.02
"""The probe images differ by ten times this, and by a twentieth of it once divided by 255."""

_USUAL_SPREAD = (1.0, 100.0)
"""How far the logits of a trained classifier move from image to image."""
_NUMB_SPREAD, _ABSURD_SPREAD = 0.25, 250.0


def on_unit_pixels(model: keras.Model, pixels: str | None, shape: Sequence[int]) -> keras.Model:
    """`model` as a function of [0, 1] images. Without `pixels`, `pixels_of` decides."""
    with probing.explained(model, shape):
        return models.with_pixels(model, pixels or pixels_of(model, shape), shape)


def pixels_of(model: keras.Model, shape: Sequence[int]) -> str:
    """The pixels that the layers of `model` point to, or "0-1" if they point to none."""
    return by_layers(model, shape)[0]


def by_layers(model: keras.Model, shape: Sequence[int]) -> tuple[str, str]:
    """Returns `pixels_of` the model, and the reason as `Convention.pixels_from` gives it.

    A model is meant for 0 to 255 if images in [0, 1] reach its first weights all but blank,
    because it has divided them by 255 or taken a mean of over 100 from them.
    """
    if converter_of(model) is not None:
        return "0-255", "preprocessor"
    names = " ".join(weight.path for weight in model.weights)
    if "dense_Dense" in names and "expanded_conv" in names:  # MobileNet with a TensorFlow.js head.
        return "signed", "teachable"
    received = _first_features(model, tuple(shape))
    if received is None:
        return "0-1", "assumed"
    level = max(1.0, float(np.abs(received).mean()))
    faint = 0 < received.std(0).mean() < _FAINT * level
    return ("0-255", "layers") if faint else ("0-1", "assumed")


def by_outputs(pixels: str, logits_under: Callable[[str], np.ndarray], *, photos: bool) -> str:
    """Exchanges "0-1" and "0-255" if `pixels` gives absurd logits, and the other usual ones.

    Args:
        logits_under: The model's logits on a few images, when they are scaled in some way.
        photos: Whether there are real images among those. A model may well be numb to noise.
    """

    def spread(scaling: str) -> float:
        scores = logits_under(scaling)
        return float(np.ptp(scores - scores.mean(1, keepdims=True), axis=0).max())

    if pixels == "0-255" and spread(pixels) > _ABSURD_SPREAD:
        other = "0-1"
    elif pixels == "0-1" and photos and spread(pixels) < _NUMB_SPREAD:
        other = "0-255"
    else:
        return pixels
    return other if _USUAL_SPREAD[0] <= spread(other) <= _USUAL_SPREAD[1] else pixels


def rescaled(images: np.ndarray, wanted: str, applied: str) -> np.ndarray:
    """What to give a function that applies one scaling, so that its model receives another.

    Every scaling is an affine map of a pixel's channels, so one traced function can try them all.
    """
    if wanted == applied:
        return images
    channels = images.shape[-1]
    corners = tf.constant(np.eye(channels + 1, channels, -1, np.float32)[:, None, None])
    ours, theirs = (np.asarray(models.SCALINGS[key](corners))[:, 0, 0] for key in (wanted, applied))
    undo = np.linalg.inv(theirs[1:] - theirs[0])
    matrix, offset = (ours[1:] - ours[0]) @ undo, (ours[0] - theirs[0]) @ undo
    return np.asarray(images.reshape(-1, channels) @ matrix + offset).reshape(images.shape)


def _first_features(model: keras.Model, shape: tuple[int, ...]) -> np.ndarray | None:
    """What the first layer with weights receives, when the model is given the probe images."""
    received = []

    def record(layer: keras.Layer, call: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        received.append(layer.first_features(inputs) if isinstance(layer, Foreign) else inputs)
        return call(inputs, *args, **options)

    whole, probe = on_unit_pixels(model, "0-1", shape), logits.probe_images(shape)
    if not model.built:
        probing.outputs_of(whole, probe)
    with passes.intercepted(filter(_learns, passes.all_layers(model)), record):
        probing.outputs_of(whole, probe)
    if not (received and hasattr(received[0], "numpy")):
        return None
    return np.asarray(received[0], np.float32)


def _learns(layer: keras.Layer) -> bool:
    scales = isinstance(layer, keras.layers.Normalization | keras.layers.BatchNormalization)
    leaf = bool(layer.weights) and len(passes.all_layers(layer)) == 1
    return isinstance(layer, Foreign) or (leaf and not scales)
