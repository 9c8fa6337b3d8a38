"""Writes a classifier in any format, and keeps it only if it answers as it should."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_robust import data, losses, runtime
from tf_robust.attacks.pgd import PGD
from tf_robust.augment.voting import Vote
from tf_robust.ground import files
from tf_robust.ground.errors import InputError
from tf_robust.ground.rng import Rng
from tf_robust.network import Network, OpenedModel, logits, queried
from tf_robust.serving import portable, saved_model
from tf_robust.threats import Linf

_CHECKED_IMAGES, _CHECKED_IN_INT8, _CALIBRATION_IMAGES = 8, 64, 256
_LARGEST_INT8_ERROR = 0.3
"""The error of quantised logits that is put up with, as a share of their spread over classes."""

_log = logging.getLogger(__name__)


def write(
    opened: OpenedModel,
    path: Path,
    pool: data.Pool | None = None,
    *,
    kind: str = "saved_model",
    quantize: str | None = None,
    vote: Vote | None = None,
) -> Path:
    """Exports `opened`, which is settled, checked and calibrated on `pool`. Returns the path.

    With a `vote`, the SavedModel holds the smoothed classifier.
    """
    if not opened.has_gradients:
        raise InputError(f"{opened.name} cannot be exported. Give the model that it came from.")
    if pool is not None:
        sample = pool.first(_CHECKED_IN_INT8 if quantize else _CHECKED_IMAGES).floats()
    elif opened.image_shape is not None:
        sample = logits.probe_images(opened.image_shape).numpy()
    else:
        raise InputError("The model does not fix its image size. Give some images to settle it.")
    shape, opened = sample.shape[1:], opened.settled(pool)
    network, names = opened.network(shape), opened.classes
    if opened.pixels_from != "saved" or opened.classes_from != "saved":
        _log.info("%s", opened.convention)
    for warning in opened.warnings:
        _log.warning("%s", warning)

    if kind == "saved_model":
        path /= str(max(saved_model.versions(path), default=0) + 1)
    with files.atomic(path) as draft, runtime.true_float32():
        if kind == "saved_model":
            saved_model.write(network, shape, names, draft, vote)
        elif kind == "onnx":
            portable.write_onnx(network.plain, shape, names, draft)
        else:
            few = pool.shuffled().first(_CALIBRATION_IMAGES).floats() if pool and quantize else None
            portable.write_litert(network.plain, shape, names, draft, few)
        if vote:
            _check_vote(vote, network, _reloaded(draft), sample)
        else:
            _check(network, _reloaded(draft), sample, quantized=bool(quantize))
    return path


def _reloaded(draft: Path) -> Any:
    if draft.is_dir():
        return saved_model.reloaded(draft)
    try:
        return queried.load(draft).model
    except InputError as error:
        raise InputError(
            f"The export was not kept. {str(error).replace(str(draft), 'It')}"
        ) from error


def _check(
    network: Network, reloaded: Callable[[Any], Any], clean: np.ndarray, *, quantized: bool
) -> None:
    plain = tf.function(network.plain, [tf.TensorSpec((None, *clean.shape[1:]))], autograph=False)
    expected = plain(clean).numpy()
    tolerance = 1e-3 * np.abs(expected).max() + 1e-6
    if np.abs(plain(clean) - expected).max() > tolerance / 10:
        return  # A stochastic model does not even agree with itself.
    labels = expected.argmax(1)

    def loss(images: tf.Tensor) -> tf.Tensor:
        # The second term lets a model without a gradient be checked on the attack's noise.
        return losses.log_odds_of_error(plain(images), labels) + 0 * images[:, 0, 0, 0]

    attacked = PGD(Linf(8 / 255), steps=5)(loss, clean, Rng(0)).images
    # Whole levels are what a served model is sent.
    both = np.round(np.concatenate([clean, attacked]) * 255) / np.float32(255)
    ours, theirs = plain(both).numpy(), np.asarray(reloaded(both))
    if quantized:
        _check_int8(ours, theirs)
    elif not (gap := np.abs(theirs - ours).max()) <= tolerance:
        raise InputError(
            f"The exported model's logits differ from the original's by {gap:g}, so it was not "
            "kept. Does a layer keep state in Python, outside its variables?"
        )


def _check_vote(
    vote: Vote, network: Network, reloaded: Callable[[Any], Any], images: np.ndarray
) -> None:
    """Each has noise of its own, so their shares of the votes can only agree roughly."""
    images = np.round(images * 255) / np.float32(255)
    ours = tf.function(lambda x: vote(network.plain, x)[0], autograph=False)(images).numpy()
    # By Hoeffding's inequality, chance makes a gap of this size less than once in 10¹⁰ times.
    if not (gap := np.abs(np.exp(reloaded(images)) - ours).max()) <= 5 / vote.draws**0.5:
        raise InputError(
            f"The exported model's votes differ from the original's by {gap:.0%}, so it was not "
            "kept. Does a layer keep state in Python, outside its variables?"
        )


def _check_int8(ours: np.ndarray, theirs: np.ndarray) -> None:
    """Compares the logits on some clean images, followed by as many adversarial ones."""
    clean, attacked = (ours.argmax(1) == theirs.argmax(1)).reshape(2, -1).mean(1)
    agreement = (
        f"The int8 file gives the model's own answer on {clean:.0%} of {len(ours) // 2} clean "
        f"images, and on {attacked:.0%} of their adversarial versions"
    )
    if not (theirs - ours).std(1).mean() <= _LARGEST_INT8_ERROR * ours.std(1).mean():
        raise InputError(
            f"{agreement}. Its logits are too far from the model's, so it was not kept. Export "
            "without --quantize, or calibrate on --data that is like what the model will see."
        )
    _log.info("%s.", agreement)
