"""Networks without residual connections."""

from collections.abc import Sequence

import keras
from keras import layers

from tf_robust.models.blocks import Shape, Tensor, classifier, conv, image_input, norm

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


def lenet(image_shape: Shape, classes: int) -> keras.Model:
    """The network of ME-ADA's digit experiments. It takes pixels unscaled."""
    x = images = keras.Input(tuple(image_shape), name="images")
    for filters in (64, 128):
        x = layers.Conv2D(filters, 5, activation="relu", kernel_initializer=_pytorch_default())(x)
        x = layers.MaxPooling2D()(x)
    x = layers.Flatten()(x)
    for _ in range(2):
        x = layers.Dense(1024, "relu", kernel_initializer=_pytorch_default())(x)
    return classifier(images, x, classes, "lenet")


def alexnet(image_shape: Shape, classes: int) -> keras.Model:
    """torchvision's AlexNet, for images of at least 63 pixels a side.

    ME-ADA measures distance on its convolutional output, which the layer "features" receives.
    """
    images, x = image_input(image_shape)
    x = layers.Conv2D(64, 11, 4, activation="relu")(layers.ZeroPadding2D(2)(x))
    x = layers.Conv2D(192, 5, padding="same", activation="relu")(layers.MaxPooling2D(3, 2)(x))
    x = layers.MaxPooling2D(3, 2)(x)
    for filters in (384, 256, 256):
        x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
    x = layers.Flatten(name="features")(layers.MaxPooling2D(3, 2)(x))
    for _ in range(2):
        x = layers.Dense(4096, "relu")(layers.Dropout(0.5)(x))
    return classifier(images, x, classes, "alexnet")


def all_conv(image_shape: Shape, classes: int) -> keras.Model:
    """AllConvNet (Springenberg et al. 2015) as in ME-ADA's code, which pads the 1×1 layers."""

    def unit(x: Tensor, filters: int, size: int, padding: str) -> Tensor:
        x = norm(layers.Conv2D(filters, size, padding=padding)(x))
        return x * keras.ops.sigmoid(1.702 * x)

    images, x = image_input(image_shape)
    for filters in (96, 192):
        for _ in range(3):
            x = unit(x, filters, 3, "same")
        x = layers.Dropout(0.5)(layers.MaxPooling2D()(x))
    size = x.shape[1:3]
    x = unit(x, 192, 3, "valid")
    for _ in range(2):
        x = unit(layers.ZeroPadding2D(1)(x), 192, 1, "valid")
    return classifier(images, x[:, : size[0], : size[1]], classes, "all_conv")


def densenet(image_shape: Shape, classes: int, *, depth: int = 40, growth: int = 12) -> keras.Model:
    """DenseNet (Huang et al. 2017) in three blocks, without bottlenecks or compression."""
    images, x = image_input(image_shape)
    x = conv(x, 2 * growth)
    for block in range(3):
        if block:
            x = layers.AveragePooling2D(2)(conv(norm(x, "relu"), x.shape[-1], 1))
        for _ in range((depth - 4) // 3):
            x = layers.Concatenate()([x, conv(norm(x, "relu"), growth)])
    return classifier(images, norm(x, "relu"), classes, "densenet")


def _pytorch_default() -> keras.Initializer:
    return keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
