"""Puts a model's input scaling inside it, so that attacks always see pixels in [0, 1]."""

from collections.abc import Callable
from typing import Any

import keras
from keras import layers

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


def with_pixels(model: keras.Model, pixels: str, image_shape: Any = None) -> keras.Model:
    """A model on [0, 1] images that shares the weights of `model`, which expects `pixels`."""
    if pixels not in SCALINGS:
        raise ValueError(f"pixels must be one of {', '.join(SCALINGS)}, not {pixels!r}.")
    if pixels == "0-1":
        return model
    images = keras.Input(tuple(image_shape or model.input_shape[1:]), name="images")
    return keras.Model(images, model(SCALINGS[pixels](images)), name=model.name)
