"""Linear evaluation: training only the last layer, on features that are computed once."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_robust import models, runtime
from tf_robust.data import Pool
from tf_robust.ground.errors import InputError
from tf_robust.network import Network, logits, on_unit_pixels
from tf_robust.runtime import parallel
from tf_robust.trainers.feed import Feed
from tf_robust.trainers.standard import Standard


class LinearProbe(Standard):
    """Trains the last dense layer of `model`, with the rest frozen in inference mode.

    Nothing can change the features, so the rest runs once an image. That rules out augmentation.
    For augmented or robust linear evaluation, freeze the layers and use `Standard` or `Madry`.
    """

    def __init__(self, model: keras.Model, *, pixels: str | None = None, **options: Any) -> None:
        head = models.last_dense(model)
        super().__init__(keras.Sequential([keras.layers.Flatten(), head]), pixels="0-1", **options)
        if self.augment.steps:
            raise InputError("LinearProbe caches its features, so it takes no augmentation.")
        # A partial hides the whole model from Keras, which would count its weights as trained.
        self._whole = functools.partial(on_unit_pixels, model, pixels)

    def build(self, input_shape: Sequence[Any]) -> None:
        self._encoder = Network(self._whole(input_shape[1:]), input_shape[1:])
        features = self._features(logits.probe_images(tuple(input_shape[1:])))
        super().build((None, 1, 1, features.shape[-1]))

    def training_feed(self, feed: Feed) -> Feed:
        return feed.with_pools(self._encode)

    def _test_dataset(self, feed: Feed) -> tf.data.Dataset:
        self._check(feed)
        return self.training_feed(feed).for_testing(self.class_count)

    def _features(self, images: tf.Tensor) -> tf.Tensor:
        return self._encoder.frozen_with_input_of(self.model.layers[-1])(images)[1]

    def _encode(self, pool: Pool) -> Pool:
        """Features pose as images of one pixel."""
        with self.distribute_strategy.scope():
            encode = parallel.Compiled(self._features)
            parts = [
                encode(pool.floats(rows))
                for rows in pool.chunks(runtime.current().images_at_once(pool.image_shape))
            ]
        return dataclasses.replace(pool, images=np.concatenate(parts)[:, None, None])
