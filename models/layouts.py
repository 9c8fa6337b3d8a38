"""Matches images, which always have height, width and channels, to the input of any model."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

InputShape = tuple[int | None, ...]


def input_shape_of(model: Any) -> InputShape | None:
    """The shape of one example as `model` declares it, or None if it declares no single one."""
    shape = getattr(model, "input_shape", None)
    if shape is None and hasattr(model, "get_build_config"):
        shape = (model.get_build_config() or {}).get("input_shape")
    if isinstance(shape, dict):
        shape = list(shape.values())
    if shape and isinstance(shape[0], list | tuple):
        shape = shape[0] if len(shape) == 1 else None
    return tuple(shape[1:]) if shape else None


def image_shape_for(shape: InputShape | None) -> tuple[int, ...] | None:
    """The height, width and channels of the images that fill an input of `shape`, if it fixes them.

    A flat input stands for a square grey or colour image.
    """
    sizes = [size for size in shape or () if size is not None]
    if not shape or len(sizes) < len(shape) or len(sizes) > 3:
        return None
    if len(sizes) == 3:
        return (*sizes[1:], sizes[0]) if _channels_first(shape) else tuple(sizes)
    if len(sizes) == 2 and 1 not in sizes:
        return (*sizes, 1)
    count = math.prod(sizes)
    squares = [(math.isqrt(count // channels),) * 2 + (channels,) for channels in (1, 3)]
    return next((square for square in squares if math.prod(square) == count), None)


def arranged(images: keras.KerasTensor, shape: InputShape | None) -> keras.KerasTensor:
    """`images` in the layout of an input of `shape`. Those that cannot fill it stay as they are."""
    own: Sequence[int] = images.shape[1:]
    if not shape or tuple(own) == shape:
        return images
    if len(shape) == 3:
        return layers.Permute((3, 1, 2))(images) if _channels_first(shape) else images
    if len(shape) == 2 and own[2] == 1 and None in shape:
        return layers.Reshape(own[:2])(images)
    fills = math.prod(own) == math.prod(size or 0 for size in shape)
    return layers.Reshape(shape)(images) if fills else images


def _channels_first(shape: InputShape) -> bool:
    return shape[0] in (1, 3) and (shape[2] is None or shape[2] > 4)
