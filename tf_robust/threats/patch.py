"""The threat of a sticker."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_robust.ground.errors import InputError
from tf_robust.threats.base import Threat


@dataclasses.dataclass(frozen=True)
class Patch(Threat):
    """One upright square, anywhere in the image, may be given any content.

    Attributes:
        share: The most that the square may cover of the image's area, such as 0.05. Its side is
            rounded down to whole pixels.
    """

    share: float

    norm = "patch"

    def __post_init__(self) -> None:
        if not (isinstance(self.share, int | float | np.floating) and 0 < self.share < 1):
            raise InputError(
                f"--patch is a share of the image's area, above 0 and below 1, not {self.share!r}. "
                "A sticker that covers 5% of the image is 0.05."
            )
        object.__setattr__(self, "share", float(self.share))
        object.__setattr__(self, "epsilon", self.share)

    def __str__(self) -> str:
        return f"patch {100 * self.share:g}%"

    def side(self, image_shape: Sequence[int]) -> int:
        """The square's side in pixels."""
        return math.isqrt(int(self.share * image_shape[0] * image_shape[1] * (1 + 1e-6)))

    def check_fits(self, image_shape: Sequence[int]) -> None:
        height, width = image_shape[:2]
        side, shorter = self.side(image_shape), min(height, width)
        if side < 1:
            raise InputError(
                f"--patch={self.share:g} is less than one pixel of a {height}×{width} image. "
                f"Give at least {math.ceil(1e6 / (height * width)) / 1e6:g}."
            )
        if side > shorter:
            raise InputError(
                f"--patch={self.share:g} is a square of {side} pixels, which does not fit in a "
                f"{height}×{width} image. Give at most {shorter**2 / (height * width):.3g}."
            )

    def measured(self, images: np.ndarray, proposals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A change's size is the share of the image that the smallest square around it covers."""
        proposals = proposals.reshape(images.shape)
        changed = (proposals != images).any(3)
        spans = [
            np.where(lines.any(1), lines.shape[1] - lines[:, ::-1].argmax(1) - lines.argmax(1), 0)
            for lines in (changed.any(2), changed.any(1))
        ]
        return proposals, np.maximum(*spans) ** 2 / (images.shape[1] * images.shape[2])

    def places(self, image_shape: Sequence[int]) -> tuple[int, int]:
        """How many rows, and how many columns, the square's top left corner can be in."""
        side = self.side(image_shape)
        return image_shape[0] - side + 1, image_shape[1] - side + 1

    def covers(self, corners: tf.Tensor, image_shape: Sequence[int]) -> tf.Tensor:
        """For each (top, left) of `corners`, a mask of one channel that is true in the square."""
        return self.square(corners, self.side(image_shape), image_shape)

    @staticmethod
    def square(corners: tf.Tensor, side: Any, image_shape: Sequence[int]) -> tf.Tensor:
        """As `covers`, for a square of any `side`."""
        top, left = tf.split(corners, 2, 1)
        down, across = tf.range(image_shape[0]) - top, tf.range(image_shape[1]) - left
        rows, columns = (down >= 0) & (down < side), (across >= 0) & (across < side)
        return (rows[:, :, None] & columns[:, None, :])[..., None]

    def gains(self, gradient: tf.Tensor, images: tf.Tensor) -> tf.Tensor:
        """For each place of the square, the most that it could add to a linear loss."""
        best = tf.reduce_sum(tf.maximum(gradient * (1 - images), -gradient * images), 3)
        for axis in (1, 2):
            side = self.side(images.shape[1:])
            ends, starts = tf.cumsum(best, axis), tf.cumsum(best, axis, exclusive=True)
            places = tf.range(images.shape[axis] - side + 1)
            best = tf.gather(ends, places + side - 1, axis=axis)
            best -= tf.gather(starts, places, axis=axis)
        return best

    def best_corners(self, gains: tf.Tensor) -> tf.Tensor:
        """The (top, left) of each image's largest gain."""
        width = gains.shape[2]
        index = tf.argmax(tf.reshape(gains, [-1, gains.shape[1] * width]), 1, tf.int32)
        return tf.stack([index // width, index % width], 1)
