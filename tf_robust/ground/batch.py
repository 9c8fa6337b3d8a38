"""What one training step works on."""

from typing import Any, NamedTuple

import tensorflow as tf


class Batch(NamedTuple):
    """One replica's examples, on their way through augmentation, the attack and the loss.

    Attributes:
        images: Float32 in [0, 1].
        progress: The share of training that is done, for schedules.
        labels: Class indices, unless the data has none.
        targets: A distribution over the classes for each image, which Mixup may blend.
        sources: For a mixed stream, 0 for a real image and 1 upwards for each proxy.
        weights: Each image's weight in the loss.
        views: Further augmented versions of `images`, for objectives that compare them.
        fixed: Whatever else an attack needs that is computed before it, once.
        adversarial: The attack's version of `images`.
        nan_share: The share of images on which the attack met a NaN gradient.
    """

    images: tf.Tensor
    progress: tf.Tensor | float = 1.0
    labels: tf.Tensor | None = None
    targets: tf.Tensor | None = None
    sources: tf.Tensor | None = None
    weights: tf.Tensor | None = None
    views: tuple[tf.Tensor, ...] = ()
    fixed: tuple[Any, ...] = ()
    adversarial: tf.Tensor | None = None
    nan_share: tf.Tensor | None = None


def to_floats(images: tf.Tensor) -> tf.Tensor:
    """Pixels as float32 in [0, 1], from uint8 or floats."""
    images = tf.convert_to_tensor(images)
    return (
        tf.cast(images, tf.float32) / 255.0
        if images.dtype == tf.uint8
        else tf.cast(images, tf.float32)
    )
