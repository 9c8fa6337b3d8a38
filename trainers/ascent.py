"""ME-ADA's maximisation phase, which turns an image into a harder one of the same class."""

import dataclasses
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from tf_robust import losses, models, runtime
from tf_robust.attacks.pgd import input_gradient
from tf_robust.data import Pool
from tf_robust.ground.rng import Rng
from tf_robust.network import Network, passes
from tf_robust.runtime import parallel
from tf_robust.threats import finite


@dataclasses.dataclass(frozen=True)
class Ascent:
    """x′ ← x′ + step_size · ∇[CE + entropy_weight · H - distance_weight · mean((z′ - z)²)]

    z is what `feature_layer` receives. The gradient is each image's own, so no result depends on
    the batch. Pixels are clipped once, at the end.

    Attributes:
        draws: For a Bayesian model, the number of weight samples whose predictions are averaged.
    """

    network: Network
    feature_layer: keras.Layer
    steps: int
    step_size: float
    entropy_weight: float
    distance_weight: float
    draws: int

    def over(self, pool: Pool, seed: tuple[int, int]) -> Iterator[np.ndarray]:
        """The harder version of every image, in order, as float32."""
        compiled = parallel.Compiled(self._climb)
        size = max(runtime.current().images_at_once(pool.image_shape) // self._draw_count(), 8)
        for rows in pool.chunks(size):
            yield compiled(
                (pool.floats(rows), pool.require_labels()[rows]), np.array(seed, np.int32)
            )

    def _climb(self, batch: tuple[tf.Tensor, tf.Tensor], seed: tf.Tensor) -> tf.Tensor:
        images, labels = batch
        forward = self.network.frozen_with_input_of(self.feature_layer)

        def predict(points: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            # A fresh Rng at each call makes these the same few networks throughout.
            with passes.sampling(self._bayesian_layers(), Rng(seed)):
                draws = [forward(points) for _ in range(self._draw_count())]
            logits, features = zip(*draws, strict=True)
            return losses.mean_prediction(logits), tf.add_n(features) / len(draws)

        def step(points: tf.Tensor) -> tuple[tf.Tensor]:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(points)
                logits, features = predict(points)
                distance = tf.reduce_mean(tf.square(features - origin), range(1, origin.shape.rank))
                gain = (
                    losses.cross_entropy(logits, tf.one_hot(labels, self.network.outputs))
                    + self.entropy_weight * losses.entropy(logits)
                    - self.distance_weight * distance
                )
            points += self.step_size * finite(input_gradient(tape, gain, points))
            return (tf.ensure_shape(points, images.shape),)

        _, origin = predict(images)
        (points,) = tf.while_loop(
            lambda _: True, parallel.loop_body(step), (images,), maximum_iterations=self.steps
        )
        return tf.clip_by_value(points, 0.0, 1.0)

    def _bayesian_layers(self) -> list[keras.Layer]:
        return [layer for layer in self.network.layers if isinstance(layer, models.Bayesian)]

    def _draw_count(self) -> int:
        return self.draws if self._bayesian_layers() else 1
