"""Exports a classifier with its preprocessing and class names, and checks the result."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_robust import data, losses
from tf_robust.attacks.pgd import PGD
from tf_robust.data.convert import fit_to
from tf_robust.ground import files
from tf_robust.ground.batch import to_floats
from tf_robust.ground.errors import InputError
from tf_robust.ground.rng import Rng
from tf_robust.network import Network, OpenedModel, class_names, logits
from tf_robust.serving.decode import decode
from tf_robust.threats import Linf

_CHECKED_IMAGES = 8

_log = logging.getLogger(__name__)


def export(
    model: Any,
    folder: files.PathLike,
    *,
    classes: class_names.Names | None = None,
    pixels: str | None = None,
    images: Any = None,
) -> Path:
    """Adds a version to `folder`, as TensorFlow Serving expects them, and returns its path.

    The version appears only once it has been reloaded and found to agree with `model`, on clean
    and on adversarial images.

    Args:
        model: A Keras 3 or Keras 2 model, a `.keras` or `.h5` file, a SavedModel or a run folder.
        classes: The names of its outputs in order, as for `evaluate`. By default they are those
            that the model or `images` carry, or else the outputs' numbers.
        pixels: What the model expects, as for `evaluate`. The signatures take plain images anyway.
        images: Examples, in any form that `evaluate` takes. With labels they measure the pixels
            and the order of the classes. They also settle an input size that the model leaves open.
    """
    opened = OpenedModel.of(model, pixels, classes)
    pool = None if images is None else _open(images, opened.image_shape)
    if pool is not None:
        sample = pool.first(_CHECKED_IMAGES).floats()
    elif opened.image_shape is not None:
        sample = logits.probe_images(opened.image_shape).numpy()
    else:
        raise InputError("The model does not fix its image size. Give some images to settle it.")
    shape, opened = sample.shape[1:], opened.settled(pool)
    network, classes = opened.network(shape), opened.classes
    if opened.pixels_from != "saved" or opened.classes_from != "saved":
        _log.info("%s", opened.convention)
    for warning in opened.warnings:
        _log.warning("%s", warning)

    path = Path(folder) / str(max(versions(Path(folder)), default=0) + 1)
    with files.atomic(path) as draft:
        _save(network, shape, classes, draft)
        try:
            _check(network, draft, tf.constant(sample))
        except tf.errors.FailedPreconditionError as error:
            raise InputError(
                f"{opened.name} keeps state that an export cannot hold, as the variables of "
                "TensorFlow 1 do. Serve it as it is, or export the Keras model that it came from."
            ) from error
    return path


def versions(folder: Path) -> list[int]:
    return [int(entry.name) for entry in folder.glob("*") if entry.name.isdecimal()]


def _open(images: Any, shape: tuple[int, ...] | None) -> data.Pool:
    if isinstance(images, str | os.PathLike):
        images = data.load(images, shape)
    pool = images.train if isinstance(images, data.Splits) else data.as_pool(images)
    return data.conform(pool, shape)


def _save(
    network: Network, shape: tuple[int, ...], classes: Sequence[str] | None, path: Path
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


def _check(network: Network, path: Path, clean: tf.Tensor) -> None:
    plain = tf.function(network.plain, autograph=False)
    expected = plain(clean).numpy()
    tolerance = 1e-3 * np.abs(expected).max() + 1e-6
    if np.abs(plain(clean) - expected).max() > tolerance / 10:
        return  # A stochastic model does not even agree with itself.
    labels = expected.argmax(1)
    attack = PGD(Linf(8 / 255), steps=5)
    attacked = attack(lambda x: losses.log_odds_of_error(plain(x), labels), clean, Rng(0)).images
    served = tf.saved_model.load(str(path))
    rounded = tf.cast(tf.round(clean * 255), tf.uint8)
    for name, images in (
        ("serve_float", clean),
        ("serve_float", attacked),
        ("serving_default", rounded),
    ):
        gap = np.abs(
            served.signatures[name](images=images)["logits"] - plain(to_floats(images))
        ).max()
        if not gap <= tolerance:
            raise InputError(
                f"The exported model's logits differ from the original's by {gap:g}, so it was not "
                "kept. Does a layer keep state in Python, outside its variables?"
            )
