"""Brings images to a model's size and channels. Training, evaluation and serving share this."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_robust.data import storage
from tf_robust.data.pool import Pool
from tf_robust.ground.errors import InputError


def fit_to(images: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """Stretches `images` to `shape`, bilinearly with antialiasing. The type is kept.

    Grey, RGB and RGBA convert to one another. Images that gain an alpha channel are opaque, and
    those that lose one are laid over white.
    """
    height, width, channels = shape
    given, white = images.shape[-1], 255 if images.dtype == tf.uint8 else 1
    if given != channels and not {given, channels} <= {1, 3, 4}:
        raise InputError(f"Images with {given} channels cannot be given {channels}.")
    result = tf.cast(images, tf.float32)
    if given == 4 and channels < 4:
        result = over_white(result, white)
    if tuple(images.shape[-3:-1]) != (height, width):
        result = tf.image.resize(result, (height, width), antialias=True)
    if channels == 1 < given:
        result = tf.image.rgb_to_grayscale(result)
    elif given == 1 < channels:
        result = tf.image.grayscale_to_rgb(result)
    if channels == 4 > given:
        result = tf.concat([result, white * tf.ones_like(result[..., :1])], -1)
    if images.dtype == tf.uint8:
        return tf.saturate_cast(tf.round(result), tf.uint8)
    return tf.clip_by_value(result, 0.0, 1.0)


def over_white(rgba: tf.Tensor, white: int = 255) -> tf.Tensor:
    """The colours of float RGBA images, as they look on a white page."""
    return white + (rgba[..., :3] - white) * rgba[..., 3:] / white


def conform(pool: Pool, shape: Sequence[int] | None) -> Pool:
    """`pool` with images of `shape`. A large result goes to the cache."""
    if shape is None or pool.image_shape == tuple(shape):
        return pool
    size = min(storage.rows_per_chunk(shape), storage.rows_per_chunk(pool.image_shape))
    parts = (fit_to(tf.constant(pool.images[rows]), shape).numpy() for rows in pool.chunks(size))
    images = storage.gathered(pool.digest, lambda: parts, (len(pool), *shape), pool.images.dtype)
    return dataclasses.replace(pool, images=images)
