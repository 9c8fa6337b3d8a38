"""The threat of a camera that is turned or moved."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.ndimage
import tensorflow as tf

from tf_robust.ground.errors import InputError
from tf_robust.ground.warping import warp
from tf_robust.threats.base import Threat


@dataclasses.dataclass(frozen=True)
class Spatial(Threat):
    """The image may be shifted, and then rotated about its centre (Engstrom et al. 2019).

    Pixels are interpolated bilinearly, and what comes in from outside the frame is black. A pose
    is three numbers from -1 to 1: the shares of these limits that the rotation, the shift across
    and the shift down use.

    Attributes:
        rotation: The largest angle either way, in degrees.
        translation: The largest shift either way along each axis, as a share of that side.
    """

    rotation: float = 0.0
    translation: float = 0.0

    norm = "spatial"
    epsilon = 1.0

    def __post_init__(self) -> None:
        number = int | float | np.number
        if not (isinstance(self.rotation, number) and 0 <= self.rotation <= 180):
            raise InputError(f"--rotation is in degrees, from 0 to 180, not {self.rotation!r}.")
        if not (isinstance(self.translation, number) and 0 <= self.translation < 1):
            raise InputError(
                f"--translation is a share of the image's side, below 1, not {self.translation!r}. "
                "A shift of 3 pixels in an image of 30 is 0.1."
            )
        if not (self.rotation or self.translation):
            raise InputError("Give a --rotation or a --translation above 0, such as 30 and 0.1.")
        for name in ("rotation", "translation"):
            object.__setattr__(self, name, float(getattr(self, name)))

    def __str__(self) -> str:
        parts = {
            f"rotation {self.rotation:g}°": self.rotation,
            f"shift {100 * self.translation:.3g}%": self.translation,
        }
        return " and ".join(text for text, amount in parts.items() if amount)

    @property
    def slug(self) -> str:
        return f"{self.norm}_{self.rotation:.6g}_{self.translation:.6g}"

    @property
    def family(self) -> str:
        return self.slug

    def to_dict(self) -> dict[str, Any]:
        limits = {"rotation": self.rotation, "translation": self.translation}
        return {"norm": self.norm, "epsilon": self.rotation, **limits}

    def check_fits(self, image_shape: Sequence[int]) -> None:
        """Any image can be turned and shifted."""

    def posed(self, images: tf.Tensor, poses: tf.Tensor) -> tf.Tensor:
        """Each image in its pose."""
        turn, across, down = tf.unstack(poses, 3, axis=1)
        shift = (across * self.translation, down * self.translation)
        moved = warp(images, angle=turn * math.radians(self.rotation), shift=shift)
        return tf.ensure_shape(tf.clip_by_value(moved, 0.0, 1.0), images.shape)

    def measured(self, images: np.ndarray, proposals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The proposals are poses. A pose's size is the largest share of a limit that it uses."""
        sides = np.array(images.shape[1:3])
        centre, moved = (sides - 1) / 2, np.empty_like(images)
        for image, result, (turn, across, down) in zip(images, moved, proposals, strict=True):
            angle = math.radians(self.rotation * turn)
            matrix = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            offset = centre - matrix @ centre + self.translation * sides * (down, across)
            for channel in range(image.shape[2]):
                result[..., channel] = scipy.ndimage.affine_transform(
                    image[..., channel], matrix, offset, order=1, mode="grid-constant"
                )
        # Zero is kept for the images that are wrong without any attack.
        return moved.clip(0, 1), np.maximum(np.abs(proposals).max(1), 1e-9).astype(np.float64)
