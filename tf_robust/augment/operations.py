"""The operations that AutoAugment and AugMix choose from, with a different one for each image."""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_robust.augment import colour
from tf_robust.ground import rows
from tf_robust.ground.warping import warp


def apply_each(
    images: tf.Tensor, names: Sequence[str], choices: tf.Tensor, amounts: tf.Tensor, fill: float
) -> tf.Tensor:
    """Gives image i the operation `names[choices[i]]`, or none for a negative choice.

    An amount of ±1 is an operation's full strength. For posterize it is the share of the 8 bits
    to drop, and for shifts a share of the side.
    """
    # All five geometric operations share one warp.
    moves = {name: index for index, name in enumerate(names) if name not in _POINTWISE}

    def move(images: tf.Tensor, amounts: tf.Tensor, choices: tf.Tensor) -> tf.Tensor:
        def amount_of(name: str) -> tf.Tensor:
            return tf.where(name in moves and choices == moves[name], amounts, 0.0)

        return warp(
            images,
            angle=math.radians(30) * amount_of("rotate"),
            shear=(0.3 * amount_of("shear_x"), 0.3 * amount_of("shear_y")),
            shift=(amount_of("shift_x"), amount_of("shift_y")),
            fill=fill,
        )

    moved = tf.reduce_any(choices[:, None] == tf.constant([*moves.values()], tf.int32), 1)
    images = _where(moved, move, images, amounts, choices)
    for index, name in enumerate(names):
        if name in _POINTWISE:
            images = _where(choices == index, _POINTWISE[name], images, amounts)
    return images


def _where(
    chosen: tf.Tensor, change: Callable[..., tf.Tensor], images: tf.Tensor, *others: tf.Tensor
) -> tf.Tensor:
    """`change(images, *others)` in the `chosen` rows. XLA needs fixed shapes, so it changes all."""
    if tf.__internal__.get_enclosing_xla_context():
        return rows.select(chosen, change(images, *others), images)
    places = tf.where(chosen)
    changed = change(*(tf.gather_nd(values, places) for values in (images, *others)))
    return tf.tensor_scatter_nd_update(images, places, changed)


def _levels(images: tf.Tensor) -> tf.Tensor:
    return tf.round(images * 255)


def _autocontrast(images: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    low, high = (reduce(images, [1, 2], keepdims=True) for reduce in (tf.reduce_min, tf.reduce_max))
    return tf.where(high > low, tf.math.divide_no_nan(images - low, high - low), images)


def _equalize(images: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    """Flattens each channel's histogram, by Pillow's rule."""
    count, (_, height, width, channels) = tf.shape(images)[0], images.shape
    planes = tf.reshape(tf.range(count * channels), [count, 1, 1, channels])
    bins = tf.cast(_levels(images), tf.int32) + 256 * planes
    histogram = tf.math.unsorted_segment_sum(tf.ones_like(images), bins, count * channels * 256)
    below = tf.cumsum(tf.reshape(histogram, [-1, 256]), 1, exclusive=True)
    brightest = tf.reshape(tf.reduce_max(bins, [1, 2]), [-1, 1])
    step = (height * width - tf.gather(histogram, brightest)) // 255
    table = tf.minimum(tf.math.divide_no_nan(below + step // 2, step) // 1, 255)
    table = tf.where(step > 0, table, tf.range(256.0))
    return tf.gather(tf.reshape(table, [-1]), bins) / 255


def _posterize(images: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    step = rows.spread(2 ** tf.round(8 * tf.abs(amount)), images)
    return _levels(images) // step * step / 255


def _solarize(images: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    return tf.where(images >= rows.spread(1 - tf.abs(amount), images), 1 - images, images)


def _sharpness(images: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    """Moves away from Pillow's smoothing, which leaves the border as it is."""
    inner = images[:, 1:-1, 1:-1]
    smoothing = (9 * tf.nn.avg_pool2d(images, 3, 1, "VALID") + 4 * inner) / 13 - inner
    smooth = images + tf.pad(smoothing, [(0, 0), (1, 1), (1, 1), (0, 0)])
    return colour.blend(smooth, images, 1 + 0.9 * amount)


_POINTWISE: dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    "autocontrast": _autocontrast,
    "brightness": lambda images, amount: colour.brightness(images, 1 + 0.9 * amount),
    "color": lambda images, amount: colour.saturation(images, 1 + 0.9 * amount),
    "contrast": lambda images, amount: colour.contrast(images, 1 + 0.9 * amount),
    "equalize": _equalize,
    "invert": lambda images, _: 1 - images,
    "posterize": _posterize,
    "sharpness": _sharpness,
    "solarize": _solarize,
}
