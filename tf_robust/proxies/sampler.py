"""Draws images from a generator that `FlowMatching` has trained."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_robust import runtime
from tf_robust.data import storage
from tf_robust.ground.errors import InputError
from tf_robust.network import Runner
from tf_robust.runtime import parallel
from tf_robust.trainers.flow import generator_shapes


class Sampler:
    """Follows the flow from noise to an image, in Euler steps.

    Args:
        steps: Passes through the network, which guidance doubles.
        guidance: Above 1, images are more typical of their class and less varied (Ho and
            Salimans 2022).
    """

    def __init__(
        self,
        generator: keras.Model,
        *,
        steps: int = 8,
        guidance: float = 1.5,
        precision: str = "auto",
    ) -> None:
        if not isinstance(steps, int) or steps < 1:
            raise InputError(f"Sampling needs a whole number of steps from 1, not {steps!r}.")
        self.image_shape, self.class_count = generator_shapes(generator)
        self._runner = Runner(generator, runtime.current().dtype(precision))
        self._steps, self._guidance = steps, guidance if self.class_count else 1
        self._compiled = parallel.Compiled(self._flow)

    def __call__(self, labels: Any, seed: Any = 0) -> np.ndarray:
        """A uint8 image for each of `labels`. Its noise depends on `seed` and its position alone.

        A generator without classes takes zeros as labels.
        """
        labels = np.asarray(labels, np.int32)
        if labels.ndim != 1 or not np.isin(labels, range(self.class_count or 1)).all():
            raise InputError(f"Labels must be a list of classes below {self.class_count or 1}.")
        noise = np.random.default_rng(seed)
        images = np.empty((len(labels), *self.image_shape), np.uint8)
        for rows in storage.chunks(len(labels), runtime.current().images_at_once(self.image_shape)):
            start = noise.standard_normal((len(rows), *self.image_shape), np.float32)
            if not np.isfinite(result := self._compiled((start, labels[rows]))).all():
                raise InputError("The generator returns NaN. Train it at a lower learning rate.")
            images[rows] = storage.as_dtype(result, np.uint8)
        return images

    def _flow(self, batch: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        noise, label = batch[0], tf.one_hot(batch[1], self.class_count)
        denoise = self._runner.frozen()

        def step(index: tf.Tensor, points: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            time = tf.fill([tf.shape(points)[0], 1], index / self._steps)
            clean = denoise([points, time, label])
            if self._guidance != 1:
                anything = denoise([points, time, tf.zeros_like(label)])
                clean = anything + self._guidance * (clean - anything)
            points += (tf.clip_by_value(clean, -1.0, 1.0) - points) / (self._steps - index)
            return index + 1, tf.ensure_shape(points, noise.shape)

        _, points = tf.while_loop(
            lambda *_: True, parallel.loop_body(step), (0.0, noise), maximum_iterations=self._steps
        )
        return tf.clip_by_value((points + 1) / 2, 0.0, 1.0)
