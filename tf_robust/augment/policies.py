"""Published augmentation policies. Keras's versions choose operations once for a whole batch."""

import dataclasses

import tensorflow as tf

from tf_robust.augment.base import Augmentation, Chain, ImageAugmentation
from tf_robust.augment.colour import ColorJitter, Grayscale
from tf_robust.augment.geometry import Flip, ResizedCrop
from tf_robust.augment.operations import apply_each
from tf_robust.ground import rows
from tf_robust.ground.batch import Batch
from tf_robust.ground.rng import Rng

# Pairs of (operation, probability, magnitude from 0 to 9), as Cubuk et al. 2019 found for CIFAR-10.
_CIFAR_POLICY = (
    (("invert", 0.1, 0), ("contrast", 0.2, 6)),
    (("rotate", 0.7, 2), ("shift_x", 0.3, 9)),
    (("sharpness", 0.8, 1), ("sharpness", 0.9, 3)),
    (("shear_y", 0.5, 8), ("shift_y", 0.7, 9)),
    (("autocontrast", 0.5, 0), ("equalize", 0.9, 0)),
    (("shear_y", 0.2, 7), ("posterize", 0.3, 7)),
    (("color", 0.4, 3), ("brightness", 0.6, 7)),
    (("sharpness", 0.3, 9), ("brightness", 0.7, 9)),
    (("equalize", 0.6, 0), ("equalize", 0.5, 0)),
    (("contrast", 0.6, 7), ("sharpness", 0.6, 5)),
    (("color", 0.7, 7), ("shift_x", 0.5, 8)),
    (("equalize", 0.3, 0), ("autocontrast", 0.4, 0)),
    (("shift_y", 0.4, 3), ("sharpness", 0.2, 6)),
    (("brightness", 0.9, 6), ("color", 0.2, 8)),
    (("solarize", 0.5, 2), ("invert", 0.0, 0)),
    (("equalize", 0.2, 0), ("autocontrast", 0.6, 0)),
    (("equalize", 0.2, 0), ("equalize", 0.6, 0)),
    (("color", 0.9, 9), ("equalize", 0.6, 0)),
    (("autocontrast", 0.8, 0), ("solarize", 0.2, 8)),
    (("brightness", 0.1, 3), ("color", 0.7, 0)),
    (("solarize", 0.4, 5), ("autocontrast", 0.9, 0)),
    (("shift_y", 0.9, 9), ("shift_y", 0.7, 9)),
    (("autocontrast", 0.9, 0), ("solarize", 0.8, 3)),
    (("equalize", 0.8, 0), ("invert", 0.1, 0)),
    (("shift_y", 0.7, 9), ("autocontrast", 0.9, 0)),
)
_LARGEST_AMOUNT = {"shift_x": 150 / 331, "shift_y": 150 / 331, "posterize": 0.5}

# None of these resembles a corruption of CIFAR-10-C.
_AUGMIX = (
    "posterize",
    "shift_x",
    "shift_y",
    "autocontrast",
    "equalize",
    "solarize",
    "rotate",
    "shear_x",
    "shear_y",
)


@dataclasses.dataclass(frozen=True)
class AutoAugment(ImageAugmentation):
    """One of the 25 two-step policies that were learnt for CIFAR-10."""

    def apply(self, images: tf.Tensor, rng: Rng) -> tf.Tensor:
        count = tf.shape(images)[:1]
        policy = rng.integers(count, len(_CIFAR_POLICY))
        for steps in zip(*_CIFAR_POLICY, strict=True):
            names = sorted({name for name, _, _ in steps})
            table = [
                (names.index(name), chance, level / 9 * _LARGEST_AMOUNT.get(name, 1))
                for name, chance, level in steps
            ]
            choice, chance, amount = tf.unstack(tf.gather(tf.constant(table), policy), 3, axis=1)
            choice = tf.where(rng.uniform(count) < chance, tf.cast(choice, tf.int32), -1)
            images = apply_each(images, names, choice, amount * rng.signs(count), fill=0.5)
        return images


@dataclasses.dataclass(frozen=True)
class AugMix(ImageAugmentation):
    """A random blend of the image and `width` chains of 1 to 3 operations (Hendrycks et al. 2020).

    Attributes:
        severity: From 1 to 10.
    """

    severity: float = 3.0
    width: int = 3

    def apply(self, images: tf.Tensor, rng: Rng) -> tf.Tensor:
        chains = tf.tile(images, [self.width, 1, 1, 1])
        count = tf.shape(chains)[:1]
        depth = rng.integers(count, 3)
        for position in range(3):
            choice = tf.where(position <= depth, rng.integers(count, len(_AUGMIX)), -1)
            amount = rng.uniform(count, 0.1, self.severity) / 10
            # Posterize keeps 4 bits or fewer, and shifts reach a third of the side.
            amount = tf.where(choice == 0, (4 + tf.floor(4 * amount)) / 8, amount)
            amount = tf.where((choice == 1) | (choice == 2), amount / 3, amount)
            chains = apply_each(chains, _AUGMIX, choice, amount * rng.signs(count), fill=0.0)
        # Exponentials that are scaled to sum to 1 follow a flat Dirichlet distribution.
        weights = 1e-9 - tf.math.log1p(-rng.uniform([self.width, tf.shape(images)[0]]))
        weights = tf.reshape(weights / tf.reduce_sum(weights, 0), [-1])
        mixture = tf.add_n(tf.split(rows.spread(weights, chains) * chains, self.width))
        mixed = images + rows.spread(rng.uniform(tf.shape(images)[:1]), images) * (mixture - images)
        return tf.clip_by_value(mixed, 0.0, 1.0)


@dataclasses.dataclass(frozen=True)
class SimCLRViews(Augmentation):
    """Colour jitter, greyscale, flip and resized crop, as RoCL takes them from SimCLR.

    Attributes:
        decay_stages: Weaken it all from full strength towards none, in this many equal stages
            of training, as DynACL does (Luo et al. 2023).
    """

    decay_stages: int | None = None

    def __call__(self, batch: Batch, rng: Rng) -> Batch:
        strength, min_area = 1.0, 0.08
        if self.decay_stages:
            strength = 1 - tf.floor(batch.progress * self.decay_stages) / self.decay_stages
            min_area = 1 - 0.9 * strength
        jitter = ColorJitter(0.4 * strength, 0.1 * strength, 0.8 * strength)
        return Chain([jitter, Grayscale(0.2 * strength), Flip(), ResizedCrop(min_area)])(batch, rng)
