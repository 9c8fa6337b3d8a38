"""Layers with the defaults of the papers' PyTorch code, which differ from Keras's."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

Tensor = Any
Shape = Sequence[int]


def image_input(shape: Shape) -> tuple[Tensor, Tensor]:
    """The model's input in [0, 1], and the same scaled to [-1, 1]."""
    images = keras.Input(tuple(shape), name="images")
    return images, layers.Rescaling(2.0, -1.0)(images)


def conv(x: Tensor, filters: int, size: int = 3, stride: int = 1, **options: Any) -> Tensor:
    """A convolution padded evenly on all sides, which Keras's "same" is not with a stride."""
    padding = "same"
    if stride > 1:
        padding = "valid"
        x = layers.ZeroPadding2D(size // 2)(x) if size > 1 else x
    options = {
        "use_bias": False,
        "kernel_initializer": keras.initializers.VarianceScaling(2.0, "fan_out"),
        **options,
    }
    return layers.Conv2D(filters, size, stride, padding, **options)(x)


def norm(x: Tensor, activation: str | None = None) -> Tensor:
    """BatchNorm, and then `activation` if there is one."""
    x = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)
    return layers.Activation(activation)(x) if activation else x


def classifier(images: Tensor, features: Tensor, classes: int, name: str) -> keras.Model:
    """Ends a network in a dense layer of logits, pooling feature maps first."""
    if len(features.shape) == 4:
        features = layers.GlobalAveragePooling2D()(features)
    return keras.Model(images, layers.Dense(classes, name="logits")(features), name=name)
