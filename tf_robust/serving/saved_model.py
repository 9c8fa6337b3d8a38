"""Exports a classifier with its preprocessing and class names, and checks the result."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_robust import data, losses
from tf_robust.attacks.pgd import PGD
from tf_robust.data.convert import fit_to
from tf_robust.ground import files
from tf_robust.ground.batch import to_floats
from tf_robust.ground.errors import InputError
from tf_robust.ground.rng import Rng
from tf_robust.network import Network, OpenedModel, logits, on_unit_pixels
from tf_robust.serving.decode import decode
from tf_robust.threats import Linf

_CHECKED_IMAGES = 8


def export(
    model: Any,
    folder: files.PathLike,
    *,
    classes: Sequence[str] | None = None,
    pixels: str | None = None,
    images: Any = None,
) -> Path:
    """Adds a version to `folder`, as TensorFlow Serving expects them, and returns its path.

    The version appears only once it has been reloaded and found to agree with `model`, on clean
    and on adversarial images.

    Args:
        model: A Keras model, a `.keras` file or a run folder.
        classes: Names for its outputs. By default those that it carries, or else their indices.
        pixels: What the model expects, as for `evaluate`. The signatures take plain images anyway.
        images: Examples to check on, in place of noise. They also settle an open input size.
    """
    opened = OpenedModel.of(model, pixels)
    if not isinstance(opened.model, keras.Model):
        raise InputError(
            f"{opened.name} is a SavedModel already. Give a .keras file or a run folder."
        )
    if images is not None:
        sample = data.conform(
            data.as_pool(images).first(_CHECKED_IMAGES), opened.image_shape
        ).floats()
    elif opened.image_shape is not None:
        sample = logits.probe_images(opened.image_shape).numpy()
    else:
        raise InputError("The model does not fix its image size. Pass some images to settle it.")
    shape = sample.shape[1:]
    network = Network(on_unit_pixels(opened.model, opened.pixels, shape), shape)
    classes = opened.classes if classes is None else classes
    if classes is not None and len(classes) != network.outputs:
        raise InputError(f"The model has {network.outputs} classes, but got {len(classes)} names.")

    path = Path(folder) / str(max(versions(Path(folder)), default=0) + 1)
    with files.atomic(path) as draft:
        _save(network, shape, classes, draft)
        _check(network, draft, tf.constant(sample))
    return path


def versions(folder: Path) -> list[int]:
    return [int(entry.name) for entry in folder.glob("*") if entry.name.isdecimal()]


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
            tf.map_fn(lambda f: fit_to(decode(f), shape), images, fn_output_signature=pixels)
        )

    def signature(function: Any, *spec: Any) -> Any:
        return tf.function(function, [tf.TensorSpec(*spec, "images")], autograph=False)

    signatures = {
        "serving_default": signature(serve_uint8, (None, *shape), tf.uint8),
        "serve_float": serve_float,
    }
    if shape[-1] in (1, 3):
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
