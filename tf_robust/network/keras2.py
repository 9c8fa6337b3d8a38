"""Opens models of Keras 2, which the `tf_keras` package of the `legacy` extra runs."""

import functools
import json
import sys
import zipfile
from pathlib import Path
from typing import Any

import h5py
import keras
import tensorflow as tf

from tf_robust import models
from tf_robust.ground.errors import InputError
from tf_robust.models.layouts import input_shape_of
from tf_robust.network import carry_over, foreign, screening, stored


class Keras2(foreign.Foreign):
    """A Keras 2 model, which answers with its own layers."""

    def __init__(self, model: Any) -> None:
        def infer(images: tf.Tensor) -> Any:
            return model(images, training=False)

        if not model.built:
            raise InputError(f"The Keras 2 model {model.name} is not built. Call it once first.")
        shape = input_shape_of(model)
        super().__init__(infer, model.variables, shape and (None, *shape), model.name)
        # A partial hides the model from Keras 3, which would take it for a layer.
        self._carry_over = functools.partial(carry_over.to_keras3, model)

    def as_trainable(self) -> keras.Model:
        return self._carry_over()


def is_model(model: Any) -> bool:
    """Whether `model` is a Keras 2 model in memory."""
    return "tf_keras" in sys.modules and isinstance(model, sys.modules["tf_keras"].Model)


def wrote(path: Path) -> bool:
    """Whether the file `path` was written by Keras 2."""
    with stored.explained(path):
        return _description(path)[0].startswith(("1.", "2."))


def load(path: Path) -> stored.Stored:
    """Loads a file that Keras 2 wrote, unless it holds code."""
    with stored.explained(path):
        screening.check_keras_config(json.loads(_description(path)[1]), path)
    try:
        import tf_keras
    except ImportError as error:
        raise InputError(
            f"{path} was written by Keras 2, which needs an extra: pip install 'tf-robust[legacy]'"
        ) from error
    with stored.explained(path):
        if h5py.is_hdf5(path):
            # An open file is read as HDF5 whatever its name ends in.
            with h5py.File(path) as file:
                screening.check_hdf5(file, path)
                model = Keras2(tf_keras.models.load_model(file, compile=False))
        else:
            model = Keras2(tf_keras.models.load_model(str(path), compile=False, safe_mode=True))
    return stored.Stored(model, models.image_shape_of(model))


def _description(path: Path) -> tuple[str, Any]:
    """The version of Keras that wrote a model file, and its layers as JSON."""
    if not h5py.is_hdf5(path):
        with zipfile.ZipFile(path) as archive:
            version = json.loads(archive.read("metadata.json")).get("keras_version", "")
            return version, archive.read("config.json")
    with h5py.File(path) as file:
        if "model_config" not in file.attrs:
            raise InputError(
                f"{path} holds weights, but no layers. Build the model, load the weights into it, "
                "and save the whole of it with model.save()."
            )
        version = file.attrs.get("keras_version", "2.")
        return version.decode() if isinstance(version, bytes) else version, file.attrs[
            "model_config"
        ]
