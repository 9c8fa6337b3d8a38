"""One sticker that works on any image, wherever it lands (Brown et al. 2017)."""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tf_robust import losses
from tf_robust.data.pool import Pool
from tf_robust.evaluation.driver import Driver
from tf_robust.ground.rng import Rng
from tf_robust.ground.warping import warp
from tf_robust.network import Classifier
from tf_robust.network.gradients import Gradient
from tf_robust.runtime import parallel
from tf_robust.threats import Patch, finite

NAME = "universal patch"
DEGREES, SMALLEST = 22.5, 0.8
"""The sticker is turned by up to so many degrees, and shrunk down to this share of its width."""

_STEPS, _BATCH = 150, 32
_RATE, _MOMENTUM, _MEMORY = 0.2, 0.8, 0.98


@dataclasses.dataclass(frozen=True)
class UniversalPatch:
    """A round sticker that fits inside the square of a `Patch`, and how well it works.

    Attributes:
        pixels: Its colours as uint8, followed by a channel that is 255 on the disc and else 0.
        fitted_on: The images that it was made with, in words. None of them is scored.
        withstood: For each image scored, whether it is classified correctly both as it is and with
            the sticker at a random place, angle and size.
    """

    pixels: np.ndarray
    fitted_on: str
    withstood: np.ndarray

    def to_dict(self) -> dict[str, Any]:
        scored = {"accuracy": float(self.withstood.mean()), "examples": len(self.withstood)}
        return {**scored, "fitted_on": self.fitted_on}


class Sticker:
    """Fits the universal patch of one threat along the gradient `guide`, and tries it on `test`.

    Without `training` images, it is fitted on half of `test` and scored on the other half.
    """

    def __init__(
        self,
        classifier: Classifier,
        threat: Patch,
        guide: Gradient,
        training: Pool | None,
        test: Pool,
        seed: int,
    ) -> None:
        self._classifier, self._threat, self._guide = classifier, threat, guide
        side = threat.side(classifier.image_shape)
        offsets = np.arange(side) - (side - 1) / 2
        self._disc = (np.hypot(*np.meshgrid(offsets, offsets)) <= side / 2)[..., None]
        self._scored, self._withstood = np.ones(len(test), bool), list[np.ndarray]()
        if training is None:
            half = np.sort(np.random.default_rng(0).permutation(len(test))[: len(test) // 2])
            training, self._scored[half] = test.select(half), False
            self._fitted_on = f"{len(half):,} of the test images, for want of training images"
        else:
            self._fitted_on = f"{len(training):,} training images"
        self._content = self._fitted(training, seed)

    def try_on(self, driver: Driver) -> None:
        """Sticks it once on each image of a block, and submits the results to the ledger."""

        def stuck(batch: tuple[np.ndarray, np.ndarray], seed: np.ndarray) -> np.ndarray:
            return np.asarray(self._stuck(tf.constant(batch[0]), self._content, Rng(seed)))

        withstood = driver.ledger.distance > 0
        withstood[withstood] = ~driver.craft(NAME, stuck, np.flatnonzero(withstood))
        self._withstood.append(withstood)

    def outcome(self) -> UniversalPatch:
        """Call it once every block has been tried."""
        colours = np.concatenate([self._content * self._disc, self._disc], 2)
        withstood = np.concatenate(self._withstood)[self._scored]
        return UniversalPatch(np.rint(colours * 255).astype(np.uint8), self._fitted_on, withstood)

    def _fitted(self, pool: Pool, seed: int) -> np.ndarray:
        """Adam on the content, with a fresh batch and fresh poses in each step."""
        rng, slopes = np.random.default_rng(seed), parallel.Compiled(self._slopes)
        content = rng.random((*self._disc.shape[:2], pool.image_shape[2]), np.float32)
        mean, square = np.zeros_like(content), np.zeros_like(content)
        for step in range(_STEPS):
            rows = np.sort(rng.choice(len(pool), _BATCH, replace=len(pool) < _BATCH))
            seeds = rng.integers(2**31, size=(_BATCH, 2), dtype=np.int32)
            slope = slopes((pool.floats(rows), pool.require_labels()[rows], seeds), content).sum(0)
            slope /= np.abs(slope).max() + 1e-30
            mean += (1 - _MOMENTUM) * (slope - mean)
            square += max(1 - _MEMORY, 1 / (step + 1)) * (slope**2 - square)
            rate = _RATE * (1 - step / _STEPS)
            content = np.clip(content + rate * mean / (np.sqrt(square) + 1e-8), 0, 1)
        # What is scored is what the file holds.
        return np.asarray(np.rint(content * 255) / 255, np.float32)

    def _slopes(self, batch: tuple[tf.Tensor, ...], content: tf.Tensor) -> tf.Tensor:
        """Each image's gradient of the logarithm of its chance of an error."""
        images, labels, seeds = batch
        model, shape = self._classifier.frozen(), self._classifier.image_shape
        copies = tf.tile(content[None], [tf.shape(images)[0], 1, 1, 1])
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(copies)
            flat = tf.reshape(self._stuck(images, copies, Rng(seeds[0])), [-1, math.prod(shape)])
        logits, pull_back = self._guide(lambda x: model(tf.reshape(x, [-1, *shape])), flat)
        labels = tf.cast(labels, tf.int32)
        doubt = tf.sigmoid(-losses.log_odds_of_error(logits, labels))[:, None]
        rivals = tf.nn.softmax(losses.wrong_logits(logits, labels))
        slope = pull_back(doubt * (rivals - tf.one_hot(labels, logits.shape[1])))
        return tf.convert_to_tensor(tape.gradient(flat, copies, finite(slope)))

    def _stuck(self, images: tf.Tensor, content: tf.Tensor, rng: Rng) -> tf.Tensor:
        shape, count, side = self._classifier.image_shape, tf.shape(images)[0], len(self._disc)
        disc = tf.constant(self._disc, tf.float32)
        layers = tf.broadcast_to(content, [count, side, side, shape[2]]) * disc
        layers = tf.concat([layers, tf.broadcast_to(disc, [count, side, side, 1])], 3)
        layers = warp(
            tf.ensure_shape(layers, [None, side, side, shape[2] + 1]),
            angle=rng.uniform([count], -1.0, 1.0) * math.radians(DEGREES),
            zoom=rng.uniform([count], SMALLEST, 1.0),
        )
        down, across = (
            tf.one_hot(rng.integers([count, 1], places) + tf.range(side), length)
            for places, length in zip(self._threat.places(shape), shape, strict=False)
        )
        layers = tf.einsum("byh,bywc->bhwc", down, tf.einsum("bxw,byxc->bywc", across, layers))
        return tf.clip_by_value(images * (1 - layers[..., -1:]) + layers[..., :-1], 0.0, 1.0)
