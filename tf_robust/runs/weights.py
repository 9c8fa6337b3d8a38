"""Identifies and copies the model that a user brings."""

import hashlib
import json
from typing import Any

import keras
import numpy as np

from tf_robust.ground.errors import InputError
from tf_robust.network import all_layers


def digest(model: keras.Model, *, with_layers: bool = False) -> str:
    """Identifies the weights of `model` and, `with_layers`, the settings of its layers too."""
    found = hashlib.sha256()
    for weight in model.get_weights():
        found.update(np.ascontiguousarray(weight).tobytes())
    for layer in all_layers(model) if with_layers else ():
        if len(all_layers(layer)) == 1:
            settings = {**layer.get_config(), "name": None}
            found.update(json.dumps(settings, default=lambda value: type(value).__name__).encode())
    return found.hexdigest()[:16]


def copy_of(model: Any, image_shape: tuple[int, ...]) -> Any:
    """A Keras model that can be trained without changing `model`. A path is returned as it is."""
    if not isinstance(model, keras.Model):
        return model

    def clone(layer: keras.Layer) -> keras.Layer:
        # Layers that training cannot change are shared, which spares a Lambda its serialisation.
        is_fixed = not layer.weights or isinstance(layer, keras.layers.Normalization)
        return layer if is_fixed else type(layer).from_config(layer.get_config())

    try:
        if type(model).__module__.startswith("keras.") and getattr(model, "inputs", None):
            twin = keras.models.clone_model(model, clone_function=clone, recursive=True)
        else:
            twin = type(model).from_config(model.get_config())
            if model.built and not twin.built:
                twin(np.zeros((1, *image_shape), np.float32))
        twin.set_weights(model.get_weights())
    except (NotImplementedError, TypeError, ValueError) as error:
        raise InputError(
            f"Keras cannot rebuild the model {model.name!r}, so a run could not store it. Let each "
            "class of your own pass **kwargs on to Keras, and give it a get_config(). A trainer "
            f"such as Madry takes any model. {str(error).strip().splitlines()[-1]}"
        ) from error
    for layer, copy in zip(all_layers(model), all_layers(twin), strict=False):
        copy.trainable = layer.trainable
    return twin
