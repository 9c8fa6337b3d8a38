"""Rebuilds a Keras 2 model from the layers of Keras 3, so that it can be trained and saved."""

import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tf_robust.ground.errors import InputError

_FUNCTIONS = {
    "__operators__.add": lambda x, y: x + y,
    "__operators__.getitem": lambda tensor, slice_spec: _sliced(tensor, slice_spec),
    "math.add": lambda x, y: x + y,
    "math.subtract": lambda x, y: x - y,
    "math.multiply": lambda x, y: x * y,
    "math.truediv": lambda x, y: x / y,
    "nn.bias_add": lambda value, bias, data_format=None: value + np.asarray(bias, np.float32),
    "nn.relu": ops.relu,
    "cast": lambda x, dtype: ops.cast(x, tf.as_dtype(dtype).name),
}
"""The TensorFlow functions that `preprocess_input` and keras.applications put between layers."""


def to_keras3(model: Any) -> keras.Model:
    """A copy of the Keras 2 `model` and its weights, which has been found to answer alike."""
    try:
        copy = _model(model)
        shape = [size or 64 for size in model.input_shape[1:]]
        noise = np.random.default_rng(0).random((2, *shape), np.float32)
        probes = tf.stack([noise[0], 255 * noise[1]])
        answers = (tf.nest.flatten(each(probes, training=False)) for each in (copy, model))
        for ours, theirs in zip(*answers, strict=True):
            for row, expected in zip(np.asarray(ours), np.asarray(theirs), strict=True):
                if not np.abs(row - expected).max() <= 1e-3 * np.abs(expected).max() + 1e-6:
                    raise ValueError("the same layers give other answers in Keras 3")
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise InputError(
            f"The Keras 2 model {model.name} can be evaluated, used to predict and exported, but "
            f"not trained: {cause}. To train it, build it in Keras 3 and load its weights."
        ) from error
    return copy


def _model(old: Any) -> keras.Model:
    """Calls a new layer wherever the graph of `old` calls one."""
    if not getattr(old, "inputs", None):
        raise ValueError(f"{old.name} is subclassed")
    inputs = [
        keras.Input(tuple(tensor.shape[1:]), dtype=tensor.dtype.name) for tensor in old.inputs
    ]
    tensors = {id(before): after for before, after in zip(old.inputs, inputs, strict=True)}

    def renewed(structure: Any) -> Any:
        return tf.nest.map_structure(lambda value: tensors.get(id(value), _plain(value)), structure)

    made: dict[Any, Any] = {}
    for _, nodes in sorted(old._nodes_by_depth.items(), reverse=True):
        for node in (node for node in nodes if not node.is_input):
            if node.layer not in made:
                made[node.layer] = _layer(node.layer)
            options = {k: v for k, v in renewed(node.call_kwargs).items() if k != "name"}
            outputs = made[node.layer](*renewed(node.call_args), **options)
            pairs = zip(tf.nest.flatten(node.outputs), tf.nest.flatten(outputs), strict=True)
            tensors |= {id(before): after for before, after in pairs}
    for before, after in made.items():
        if isinstance(after, keras.Layer) and not isinstance(after, keras.Model):
            after.set_weights(before.get_weights())
            if isinstance(after, layers.Normalization) and after.weights:
                after.finalize_state()
    outputs = renewed(old._nested_outputs)
    return keras.Model(
        inputs[0] if len(inputs) == 1 else inputs,
        outputs[0] if isinstance(outputs, list) and len(outputs) == 1 else outputs,
        name=old.name.replace("/", "_"),
    )


def _layer(old: Any) -> Any:
    kind = type(old).__name__
    if hasattr(old, "layers"):
        return _model(old)
    if kind in ("TFOpLambda", "SlicingOpLambda"):
        if old.symbol not in _FUNCTIONS:
            raise ValueError(f"it calls tf.{old.symbol}")
        return _FUNCTIONS[old.symbol]
    new = getattr(layers, kind, None)
    if new is None or kind == "Lambda" or not type(old).__module__.startswith("tf_keras."):
        raise ValueError(f"its layer {old.name}, a {kind}, is no stock layer of Keras 3")
    known = {*inspect.signature(new).parameters, "trainable"}
    config = {
        key: value
        for key, value in old.get_config().items()
        if key in known and key != "dtype" and not key.endswith("_initializer")
    }
    if isinstance(config.get("axis"), list) and len(config["axis"]) == 1:
        (config["axis"],) = config["axis"]
    # Keras 3 names the operations between layers as Keras 2 named its merging layers.
    name = old.name.replace("/", "_") + (
        "_layer" if kind in ("Add", "Multiply", "Subtract") else ""
    )
    return new.from_config({**config, "name": name})


def _sliced(tensor: Any, spec: Any) -> Any:
    """`tensor[spec]`, where Keras 2 has written each slice as a dict."""
    parts = spec if isinstance(spec, list | tuple) else [spec]
    key = tuple(
        slice(p["start"], p["stop"], p["step"]) if isinstance(p, dict) else p for p in parts
    )
    return tensor[key]


def _plain(value: Any) -> Any:
    """A constant argument of a call, in a form that Keras 3 can save."""
    return value.numpy() if isinstance(value, tf.Tensor) else value
