"""Writes a classifier as a SavedModel, with its preprocessing and its class names."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_robust.augment.voting import Vote
from tf_robust.data.convert import fit_to
from tf_robust.ground.batch import to_floats
from tf_robust.network import Network
from tf_robust.serving.decode import decode


def versions(folder: Path) -> list[int]:
    return [int(entry.name) for entry in folder.glob("*") if entry.name.isdecimal()]


def write(
    network: Network,
    shape: tuple[int, ...],
    classes: Sequence[str] | None,
    path: Path,
    vote: Vote | None = None,
) -> None:
    names = list(map(str, range(network.outputs) if classes is None else classes))
    module = tf.Module()
    module.weights = [variable.value for variable in network.model.variables]
    if classes is not None:
        module.given_class_names = tf.Variable(names, trainable=False)

    @tf.function(
        input_signature=[tf.TensorSpec((None, *shape), tf.float32, "images")], autograph=False
    )  # type: ignore[untyped-decorator]
    def serve_float(images: tf.Tensor) -> dict[str, tf.Tensor]:
        if vote:
            shares, abstains = vote(network.plain, images)
            return {
                "logits": tf.math.log(shares + 1e-12),
                "probabilities": shares,
                "class_name": tf.where(abstains, "", tf.gather(names, tf.argmax(shares, -1))),
                "abstains": abstains,
            }
        scores = network.plain(images)
        return {
            "logits": scores,
            "probabilities": tf.nn.softmax(scores),
            "class_name": tf.gather(names, tf.argmax(scores, -1)),
        }

    def serve_uint8(images: tf.Tensor) -> Any:
        return serve_float(to_floats(images))

    def serve_bytes(images: tf.Tensor) -> Any:
        pixels = tf.TensorSpec(shape, tf.uint8)
        return serve_uint8(
            tf.map_fn(
                lambda f: fit_to(decode(f, shape[-1]), shape), images, fn_output_signature=pixels
            )
        )

    def signature(function: Any, *spec: Any) -> Any:
        return tf.function(function, [tf.TensorSpec(*spec, "images")], autograph=False)

    signatures = {
        "serving_default": signature(serve_uint8, (None, *shape), tf.uint8),
        "serve_float": serve_float,
    }
    if shape[-1] in (1, 3, 4):
        signatures["serve_bytes"] = signature(serve_bytes, (None,), tf.string)
    tf.saved_model.save(module, str(path), signatures)


def reloaded(path: Path) -> Callable[[np.ndarray], np.ndarray]:
    """The logits of the export at `path` for float images, which are sent as uint8 pixels."""
    served = tf.saved_model.load(str(path))
    # This signature goes through `serve_float`, and so checks both.
    return lambda images: served.signatures["serving_default"](
        images=tf.cast(tf.round(images * 255), tf.uint8)
    )["logits"]
