"""Augmentations that move pixels."""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from tf_robust.augment import mirroring
from tf_robust.augment.base import Augmentation, Chain, Evidence, ImageAugmentation, sometimes
from tf_robust.ground.rng import Rng
from tf_robust.ground.warping import warp


@dataclasses.dataclass(frozen=True)
class Flip(ImageAugmentation):
    """Mirrors half of the images, left to right.

    Attributes:
        only_if_safe: Have the trainer look at its images first, and leave them unmirrored if a
            mirror image is no longer of its class, as with text and digits.
    """

    only_if_safe: bool = False

    def suited_to(self, evidence: Evidence) -> Augmentation:
        if not self.only_if_safe:
            return self
        if reason := mirroring.objection(evidence.pool):
            evidence.notes.append(f"Training images are not mirrored, because {reason}.")
            return Chain()
        evidence.notes.append("Training images are mirrored, since mirror images look like them.")
        return Flip()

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


def _resampler(size: int, start: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """For each image, the matrix that stretches a span of one axis over all of it."""
    grid = tf.range(size, dtype=tf.float32)
    centres = start[:, None] * size + (grid + 0.5) * length[:, None] - 0.5
    return tf.nn.relu(1 - tf.abs(tf.clip_by_value(centres, 0, size - 1)[..., None] - grid))
