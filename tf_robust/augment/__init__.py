"""Augmentation that is drawn for each image, works on whole batches, and compiles."""

from tf_robust.augment.base import Augmentation, BySource, Chain, ImageAugmentation
from tf_robust.augment.geometry import Affine, Flip, ResizedCrop, Shift

__all__ = [
    "Affine",
    "Augmentation",
    "BySource",
    "Chain",
    "Flip",
    "ImageAugmentation",
    "ResizedCrop",
    "Shift",
]
