"""Patch-wise adversarial regularisation (Wang et al. 2019), one of ME-ADA's baselines."""

from typing import Any

import keras
import tensorflow as tf

from tf_robust import losses
from tf_robust.ground.batch import Batch
from tf_robust.ground.errors import InputError
from tf_robust.ground.rng import Rng
from tf_robust.network import all_layers, logits
from tf_robust.trainers.base import Outcome, Trainer


class PAR(Trainer):
    """A side classifier guesses the label from each patch, and the features learn to foil it.

    Args:
        weight: How strongly the features oppose the side classifier.
        layer: The name of the layer that gets those early features. Else the second convolution.
        **options: As for `Trainer`.
    """

    def __init__(
        self, model: keras.Model, *, weight: float = 1.0, layer: str | None = None, **options: Any
    ) -> None:
        super().__init__(model, **options)
        self.weight, self._layer_name = weight, layer

    def build_objective(self, image_shape: tuple[int, ...]) -> None:
        _, features = self.network.frozen_with_input_of(self._tap())(
            logits.probe_images(image_shape)
        )
        self.patch_classifier = keras.layers.Dense(self.network.outputs, dtype="float32")
        self.patch_classifier.build(features.shape)

    def objective(self, batch: Batch, rng: Rng) -> Outcome:
        scores, features = self.network.training_with_input_of(self._tap(), batch.images, rng)
        reversed_gradient = (1 + self.weight) * tf.stop_gradient(features) - self.weight * features
        patches = losses.cross_entropy(
            self.patch_classifier(reversed_gradient),
            tf.reshape(batch.targets, [-1, 1, 1, self.network.outputs]),
        )
        return Outcome(
            losses.cross_entropy(scores, batch.targets) + tf.reduce_mean(patches, [1, 2]), scores
        )

    def _tap(self) -> keras.Layer:
        if self._layer_name is not None:
            return self.network.layer(self._layer_name)
        convolutions = [
            layer for layer in all_layers(self.model) if isinstance(layer, keras.layers.Conv2D)
        ]
        if len(convolutions) < 2:
            raise InputError("PAR needs a model with two convolutions, or the name of a `layer`.")
        return convolutions[1]
