"""Augmentations that move pixels."""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from tf_robust.augment.base import ImageAugmentation, sometimes
from tf_robust.ground.rng import Rng


@dataclasses.dataclass(frozen=True)
class Flip(ImageAugmentation):
    """Mirrors half of the images, left to right."""

    def apply(self, images: tf.Tensor, rng: Rng) -> tf.Tensor:
        return sometimes(0.5, tf.reverse(images, [2]), images, rng)


@dataclasses.dataclass(frozen=True)
class Shift(ImageAugmentation):
    """Pads by `pixels` and crops back at random. The default is an eighth of the shorter side."""

    pixels: int | None = None
    reflect: bool = False

    def apply(self, images: tf.Tensor, rng: Rng) -> tf.Tensor:
        _, height, width, _ = images.shape
        pad = min(height, width) // 8 if self.pixels is None else self.pixels
        mode = "REFLECT" if self.reflect else "CONSTANT"
        padded = tf.pad(images, [(0, 0), (pad, pad), (pad, pad), (0, 0)], mode)
        top, left = tf.unstack(rng.integers([2, tf.shape(images)[0], 1], 2 * pad + 1), 2)
        padded = tf.gather(padded, top + tf.range(height), axis=1, batch_dims=1)
        return tf.gather(padded, left + tf.range(width), axis=2, batch_dims=1)


@dataclasses.dataclass(frozen=True)
class Affine(ImageAugmentation):
    """Rotates, zooms, shears and shifts, each uniformly up to the amount given.

    Attributes:
        zoom: The natural logarithm of the largest factor.
        shift: A share of the side.
    """

    degrees: float = 15.0
    zoom: float = 0.15
    shear: float = 0.15
    shift: float = 0.1

    def apply(self, images: tf.Tensor, rng: Rng) -> tf.Tensor:
        draws = tf.unstack(rng.uniform([5, tf.shape(images)[0]], -1.0, 1.0), 5)
        return warp(
            images,
            angle=draws[0] * math.radians(self.degrees),
            zoom=tf.exp(draws[1] * self.zoom),
            shear=(draws[2] * self.shear, 0.0),
            shift=(draws[3] * self.shift, draws[4] * self.shift),
        )


@dataclasses.dataclass(frozen=True)
class ResizedCrop(ImageAugmentation):
    """Stretches a random box of at least `min_area` and an aspect of 3/4 to 4/3 over the image."""

    min_area: Any = 0.08

    def apply(self, images: tf.Tensor, rng: Rng) -> tf.Tensor:
        count = tf.shape(images)[0]
        # As in torchvision: the first of ten tries that fits, or else the whole image.
        area = rng.uniform([count, 10], self.min_area, 1.0)
        aspect = tf.exp(rng.uniform([count, 10], math.log(3 / 4), math.log(4 / 3)))
        sides = tf.pad(
            tf.sqrt(tf.stack([area / aspect, area * aspect], -1)),
            [(0, 0), (0, 1), (0, 0)],
            constant_values=1.0,
        )
        fits = tf.reduce_all(sides <= 1, -1)
        first = tf.reduce_min(tf.where(fits, tf.range(11), 10), 1)
        height, width = tf.unstack(tf.gather(sides, first, batch_dims=1), 2, axis=1)
        down = _resampler(images.shape[1], rng.uniform([count]) * (1 - height), height)
        across = _resampler(images.shape[2], rng.uniform([count]) * (1 - width), width)
        return tf.einsum("bxw,bywc->byxc", across, tf.einsum("byh,bhwc->bywc", down, images))


def warp(
    images: tf.Tensor,
    *,
    angle: tf.Tensor,
    zoom: Any = 1.0,
    shear: tuple[Any, Any] = (0.0, 0.0),
    shift: tuple[Any, Any] = (0.0, 0.0),
    fill: float = 0.0,
) -> tf.Tensor:
    """An affine map about the centre, with bilinear sampling. Pairs are (across, down).

    Each amount is a scalar or has one value an image. Keras's own warp does not compile.
    """
    _, height, width, channels = images.shape

    def each(value: Any) -> tf.Tensor:
        return tf.reshape(tf.cast(value, tf.float32), [-1, 1, 1])

    x = tf.range(width, dtype=tf.float32)[None, None, :] - (width - 1) / 2
    y = tf.range(height, dtype=tf.float32)[None, :, None] - (height - 1) / 2
    x, y = x + each(shear[0]) * y, y + each(shear[1]) * x
    cos, sin = each(tf.cos(angle) / zoom), each(tf.sin(angle) / zoom)
    # One pixel of `fill` all round takes every sample that falls outside.
    column = cos * x - sin * y + each(shift[0]) * width + (width + 1) / 2
    row = sin * x + cos * y + each(shift[1]) * height + (height + 1) / 2
    column, row = tf.clip_by_value(column, 0, width + 1), tf.clip_by_value(row, 0, height + 1)
    left, top = tf.minimum(tf.floor(column), width), tf.minimum(tf.floor(row), height)
    padded = tf.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=fill)
    pixels, stride = tf.reshape(padded, [-1, channels]), width + 2
    origin = tf.range(tf.shape(images)[0])[:, None, None] * stride * (height + 2)
    corner = origin + tf.cast(top, tf.int32) * stride + tf.cast(left, tf.int32)

    def along_row(start: tf.Tensor) -> tf.Tensor:
        first = tf.gather(pixels, start)
        return first + (column - left)[..., None] * (tf.gather(pixels, start + 1) - first)

    upper = along_row(corner)
    return upper + (row - top)[..., None] * (along_row(corner + stride) - upper)


def _resampler(size: int, start: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """For each image, the matrix that stretches a span of one axis over all of it."""
    grid = tf.range(size, dtype=tf.float32)
    centres = start[:, None] * size + (grid + 0.5) * length[:, None] - 0.5
    return tf.nn.relu(1 - tf.abs(tf.clip_by_value(centres, 0, size - 1)[..., None] - grid))
