"""Residual networks for any image size.

Images of up to 64 pixels a side get the 3×3 stem that CIFAR papers use. Larger ones get
ImageNet's, which shrinks them fourfold.
"""

from collections.abc import Callable, Sequence

import keras
from keras import layers

from tf_robust.models.blocks import Shape, Tensor, classifier, conv, image_input, norm

Block = Callable[[Tensor, int, int, str], Tensor]
"""Takes the input, the width, the stride and the activation."""

_LARGEST_SMALL_IMAGE = 64


def resnet18(
    image_shape: Shape, classes: int, *, activation: str = "relu", width: int = 64
) -> keras.Model:
    """ResNet-18 (He et al. 2016). `width` is that of the first stage."""
    images, x = _stem(image_shape, width, activation, bare=False)
    x = stages(x, basic_block, [2, 2, 2, 2], width, activation)
    return classifier(images, x, classes, "resnet18")


def small_resnet(
    image_shape: Shape, classes: int, *, activation: str = "relu", width: int = 32
) -> keras.Model:
    """Seven convolutions that shrink the image early: a fortieth of ResNet-18's work, for a CPU."""
    images, x = image_input(image_shape)
    x = norm(conv(x, width, 3, 2), activation)
    while max(x.shape[1:3]) > _LARGEST_SMALL_IMAGE // 4:
        x = norm(conv(x, width, 3, 2), activation)
    for filters in (2 * width, 4 * width):
        x = basic_block(norm(conv(x, filters, 3, 2), activation), filters, 1, activation)
    return classifier(images, x, classes, "small_resnet")


def resnet50(image_shape: Shape, classes: int, *, activation: str = "relu") -> keras.Model:
    """ResNet-50, with each stride on the 3×3 convolution."""
    images, x = _stem(image_shape, 64, activation, bare=False)
    x = stages(x, _bottleneck, [3, 4, 6, 3], 64, activation)
    return classifier(images, x, classes, "resnet50")


def preact_resnet18(image_shape: Shape, classes: int, *, activation: str = "relu") -> keras.Model:
    """ResNet-18 with pre-activation blocks."""
    images, x = _stem(image_shape, 64, activation, bare=True)
    x = stages(x, _preactivation_block, [2, 2, 2, 2], 64, activation)
    return classifier(images, norm(x, activation), classes, "preact_resnet18")


def wide_resnet(
    image_shape: Shape, classes: int, *, depth: int = 28, widen: int = 10, activation: str = "relu"
) -> keras.Model:
    """WRN-`depth`-`widen` (Zagoruyko and Komodakis 2016), without dropout."""
    if depth < 10 or (depth - 4) % 6:
        raise ValueError(f"A WideResNet's depth is 6n + 4, such as 28 or 34, not {depth}.")
    images, x = _stem(image_shape, 16, activation, bare=True)
    x = stages(x, _preactivation_block, [(depth - 4) // 6] * 3, 16 * widen, activation)
    return classifier(images, norm(x, activation), classes, f"wrn_{depth}_{widen}")


def resnext29(image_shape: Shape, classes: int, *, activation: str = "relu") -> keras.Model:
    """ResNeXt-29 with 4 groups of 32 channels (Xie et al. 2017)."""

    def block(x: Tensor, width: int, stride: int, activation: str) -> Tensor:
        y = norm(conv(x, width, 1), activation)
        y = norm(conv(y, width, 3, stride, groups=4), activation)
        return _join(x, norm(conv(y, 2 * width, 1)), stride, activation)

    images, x = _stem(image_shape, 64, activation, bare=False)
    return classifier(images, stages(x, block, [3, 3, 3], 128, activation), classes, "resnext29")


def basic_block(x: Tensor, width: int, stride: int, activation: str) -> Tensor:
    y = norm(conv(x, width, 3, stride), activation)
    return _join(x, norm(conv(y, width)), stride, activation)


def _imagenet_stem(x: Tensor, width: int, activation: str) -> Tensor:
    x = norm(conv(x, width, 7, 2), activation)
    return layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))


def _bottleneck(x: Tensor, width: int, stride: int, activation: str) -> Tensor:
    y = norm(conv(x, width, 1), activation)
    y = norm(conv(y, width, 3, stride), activation)
    return _join(x, norm(conv(y, 4 * width, 1)), stride, activation)


def _preactivation_block(x: Tensor, width: int, stride: int, activation: str) -> Tensor:
    y = norm(x, activation)
    shortcut = conv(y, width, 1, stride) if stride > 1 or x.shape[-1] != width else x
    y = norm(conv(y, width, 3, stride), activation)
    return layers.Add()([shortcut, conv(y, width)])


def _join(x: Tensor, residual: Tensor, stride: int, activation: str) -> Tensor:
    if stride > 1 or x.shape[-1] != residual.shape[-1]:
        x = norm(conv(x, residual.shape[-1], 1, stride))
    return layers.Activation(activation)(layers.Add()([x, residual]))


def _stem(shape: Shape, width: int, activation: str, *, bare: bool) -> tuple[Tensor, Tensor]:
    """The input and the first features. Pre-activation blocks normalise a `bare` stem."""
    images, x = image_input(shape)
    if min(shape[:2]) > _LARGEST_SMALL_IMAGE:
        return images, _imagenet_stem(x, width, activation)
    x = conv(x, width)
    return images, x if bare else norm(x, activation)


def stages(x: Tensor, block: Block, depths: Sequence[int], width: int, activation: str) -> Tensor:
    for stage, depth in enumerate(depths):
        for index in range(depth):
            x = block(x, width * 2**stage, 2 if stage and not index else 1, activation)
    return x
