"""Puts a model's input scaling inside it, so that attacks always see pixels in [0, 1]."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from tf_robust.models import layouts

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_VARIANCE = (0.229**2, 0.224**2, 0.225**2)
_CAFFE_MEAN = (103.939, 116.779, 123.68)


def _caffe(images: Any) -> Any:
    blue_first = keras.ops.flip(layers.Rescaling(255.0)(images), -1)
    return layers.Normalization(mean=_CAFFE_MEAN, variance=(1.0, 1.0, 1.0))(blue_first)


SCALINGS: dict[str, Callable[[Any], Any]] = {
    "0-1": lambda images: images,
    "0-255": lambda images: layers.Rescaling(255.0)(images),
    "signed": lambda images: layers.Rescaling(2.0, -1.0)(images),
    "imagenet": lambda x: layers.Normalization(mean=_IMAGENET_MEAN, variance=_IMAGENET_VARIANCE)(x),
    "caffe": _caffe,
    "bgr": lambda images: keras.ops.flip(images, -1),
    "bgr-0-255": lambda images: SCALINGS["0-255"](SCALINGS["bgr"](images)),
    "bgr-signed": lambda images: SCALINGS["signed"](SCALINGS["bgr"](images)),
    "bgr-imagenet": lambda images: SCALINGS["imagenet"](SCALINGS["bgr"](images)),
}
"""What a model may expect. "signed", "imagenet" and "caffe" are the modes "tf", "torch" and
"caffe" of keras.applications. The "bgr" forms reverse the channels first, as OpenCV reads them."""


def scalings_for(channels: int) -> list[str]:
    """The keys of `SCALINGS` that suit images with this many channels."""
    return list(SCALINGS) if channels == 3 else ["0-1", "0-255", "signed"]


def converter_of(model: Any) -> Any:
    """The layer with which a KerasHub classifier prepares images from 0 to 255, or None.

    KerasHub applies it in `fit` and `predict`, but not when the model is called.
    """
    return getattr(getattr(model, "preprocessor", None), "image_converter", None)


def image_shape_of(model: Any) -> tuple[int, ...] | None:
    """The height, width and channels of the images that `model` takes, if it fixes all three."""
    shape = layouts.input_shape_of(model)
    size = getattr(converter_of(model), "image_size", None)
    return layouts.image_shape_for(shape) or (size and (*size, (shape or (3,))[-1] or 3))


def with_pixels(model: keras.Model, pixels: str, image_shape: Any = None) -> keras.Model:
    """A model on [0, 1] images that shares the weights of `model`, which expects `pixels`.

    The images have height, width and channels, whatever the layout of the input of `model`. A
    KerasHub classifier gets "0-255" through its preprocessor, and any other `pixels` without it.
    """
    if pixels not in SCALINGS:
        raise ValueError(f"pixels must be one of {', '.join(SCALINGS)}, not {pixels!r}.")
    shape = image_shape or image_shape_of(model)
    if shape is None and pixels == "0-1":
        return model
    images = keras.Input(tuple(shape or model.input_shape[1:]), name="images")
    if pixels not in scalings_for(images.shape[-1]):
        raise ValueError(f"the pixels {pixels!r} need 3 channels.")
    scaled = SCALINGS[pixels](images)
    if pixels == "0-255" and (converter := converter_of(model)) is not None:
        scaled = _as_rescaling(converter, images.shape[1:])(scaled)
    inputs = layouts.arranged(scaled, layouts.input_shape_of(model))
    return model if inputs is images else keras.Model(images, model(inputs), name=model.name)


def _as_rescaling(converter: Any, shape: tuple[int, ...]) -> keras.Layer:
    """A stock layer that does what `converter` does to images that have the right size."""
    noise = np.random.default_rng(0).uniform(0, 255, shape)
    probes = np.array([np.zeros(shape), np.full(shape, 255), noise], np.float32)
    black, white, converted = keras.ops.convert_to_numpy(converter(probes)).astype(np.float64)
    offset, scale = black[0, 0], (white[0, 0] - black[0, 0]) / 255
    tolerance = 0.01 * np.abs(converted).max()
    if converted.shape != shape or np.abs(noise * scale + offset - converted).max() > tolerance:
        raise ValueError("Its preprocessor does more than scale images of this size.")
    return layers.Rescaling(scale.tolist(), offset.tolist())
