"""Networks without residual connections."""

from collections.abc import Sequence

import keras
from keras import layers

from tf_robust.models.blocks import Shape, classifier, image_input

_LARGEST_FLATTENED_MAP = 8


def small_cnn(
    image_shape: Shape,
    classes: int,
    *,
    filters: Sequence[int] = (16, 32),
    features: int = 128,
    activation: str = "relu",
) -> keras.Model:
    """4×4 convolutions of stride 2 and one dense layer: quick to train on a CPU.

    The last convolution is repeated until the feature maps are at most 8 pixels a side.
    """
    images, x = image_input(image_shape)
    widths = list(filters)
    while widths or max(x.shape[1:3]) > _LARGEST_FLATTENED_MAP:
        width = widths.pop(0) if widths else filters[-1]
        x = layers.Conv2D(width, 4, 2, "same", activation=activation)(x)
    x = layers.Dense(features, activation)(layers.Flatten()(x))
    return classifier(images, x, classes, "small_cnn")
