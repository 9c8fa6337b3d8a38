"""Brings images to a model's size and channels. Training, evaluation and serving share this."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_robust.data import storage
from tf_robust.data.pool import Pool
from tf_robust.ground.errors import InputError


def fit_to(images: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """Stretches grey or RGB `images` to `shape`, bilinearly with antialiasing. The type is kept."""
    height, width, channels = shape
    result = tf.cast(images, tf.float32)
    if tuple(images.shape[-3:-1]) != (height, width):
        result = tf.image.resize(result, (height, width), antialias=True)
    if (images.shape[-1], channels) == (3, 1):
        result = tf.image.rgb_to_grayscale(result)
    elif (images.shape[-1], channels) == (1, 3):
        result = tf.image.grayscale_to_rgb(result)
    elif images.shape[-1] != channels:
        raise InputError(f"Images with {images.shape[-1]} channels cannot be given {channels}.")
    if images.dtype == tf.uint8:
        return tf.saturate_cast(tf.round(result), tf.uint8)
    return tf.clip_by_value(result, 0.0, 1.0)


def conform(pool: Pool, shape: Sequence[int] | None) -> Pool:
    """`pool` with images of `shape`. A large result goes to the cache."""
    if shape is None or pool.image_shape == tuple(shape):
        return pool
    size = min(storage.rows_per_chunk(shape), storage.rows_per_chunk(pool.image_shape))
    parts = (fit_to(tf.constant(pool.images[rows]), shape).numpy() for rows in pool.chunks(size))
    if len(pool) * np.prod(shape) * pool.images.dtype.itemsize <= storage.IN_MEMORY_BYTES:
        return dataclasses.replace(pool, images=np.concatenate(list(parts)))
    path = storage.cache_path(pool.digest(), tuple(shape), suffix=".npy")
    if not path.exists():
        storage.write_npy(path, parts, (len(pool), *shape), pool.images.dtype)
    return dataclasses.replace(pool, images=storage.open_npy(path))
