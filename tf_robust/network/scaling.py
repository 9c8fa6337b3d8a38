"""Notices a model that is meant for pixels from 0 to 255, which Keras models often are."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_robust import models
from tf_robust.network import logits, passes

_FAINT = 0.02
"""The probe images differ by ten times this, and by a twentieth of it once divided by 255."""


def on_unit_pixels(model: keras.Model, pixels: str | None, shape: Sequence[int]) -> keras.Model:
    """`model` as a function of [0, 1] images. Without `pixels`, `pixels_of` decides."""
    return models.with_pixels(model, pixels or pixels_of(model, shape), shape)


def pixels_of(model: keras.Model, shape: Sequence[int]) -> str:
    """Returns "0-255" if the model scales its input down that far before its first weights."""
    received = []

    def record(layer: keras.Layer, call: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        received.append(inputs)
        return call(inputs, *args, **options)

    probe = logits.probe_images(tuple(shape))
    try:
        if not model.built:
            model(probe, training=False)
        with passes.intercepted(filter(_learns, passes.all_layers(model)), record):
            model(probe, training=False)
    except (ValueError, tf.errors.InvalidArgumentError):
        return "0-1"  # `Network` explains a model that does not take the images.
    if not (received and hasattr(received[0], "numpy")):
        return "0-1"
    return "0-255" if 0 < np.asarray(received[0], np.float32).std(0).mean() < _FAINT else "0-1"


def _learns(layer: keras.Layer) -> bool:
    scales = isinstance(layer, keras.layers.Normalization | keras.layers.BatchNormalization)
    return bool(layer.weights) and not scales and len(passes.all_layers(layer)) == 1
