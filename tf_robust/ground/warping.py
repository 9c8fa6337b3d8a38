"""Rotating, zooming, shearing and shifting a batch of images."""

from typing import Any

import tensorflow as tf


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
