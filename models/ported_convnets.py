"""Rebuilds timm's ResNets and ConvNeXts, of whatever depth and width their weights have.

Each function takes normalised images and returns pooled features.
"""

from collections.abc import Mapping
from typing import Any

from keras import layers

from tf_robust.models.blocks import Tensor
from tf_robust.models.porting import Port


def resnet(x: Tensor, port: Port, config: Mapping[str, Any]) -> Tensor:
    """ResNet (He et al. 2016) with basic or bottleneck blocks, which may be wide or grouped."""
    x = layers.Activation("relu")(port.conv_norm(x, "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage in range(1, 5):
        x = _residual_block(x, port, f"layer{stage}.0", 2 if stage > 1 else 1)
        for block in port.numbered(f"layer{stage}.{{}}", 1):
            x = _residual_block(x, port, block, 1)
    return layers.GlobalAveragePooling2D()(x)


def convnext(x: Tensor, port: Port, config: Mapping[str, Any]) -> Tensor:
    """ConvNeXt (Liu et al. 2022)."""
    if min(x.shape[1:3]) < 32:  # It halves the image five times.
        x = layers.Resizing(*(max(side, 32) for side in x.shape[1:3]))(x)
    epsilon = 1e-5 if config["architecture"] == "convnext_xxlarge" else 1e-6
    x = port.layer_norm(port.patches(x, "stem.0", 4), "stem.1", epsilon)
    for stage in range(4):
        if stage:
            x = port.layer_norm(x, f"stages.{stage}.downsample.0", epsilon)
            x = port.patches(x, f"stages.{stage}.downsample.1", 2)
        for block in port.numbered(f"stages.{stage}.blocks.{{}}"):
            y = port.layer_norm(port.depthwise(x, f"{block}.conv_dw"), f"{block}.norm", epsilon)
            y = port.dense(port.dense(y, f"{block}.mlp.fc1", "gelu"), f"{block}.mlp.fc2")
            x = layers.Add()([x, port.scaled(y, f"{block}.gamma")])
    return port.layer_norm(layers.GlobalAveragePooling2D()(x), "head.norm", epsilon)


def _residual_block(x: Tensor, port: Port, block: str, stride: int) -> Tensor:
    """The stride is on the first 3×3 convolution."""
    strides = (1, stride, 1) if port.has(f"{block}.conv3") else (stride, 1)
    y = x
    for number, step in enumerate(strides, 1):
        y = layers.Activation("relu")(y) if number > 1 else y
        y = port.conv_norm(y, f"{block}.conv{number}", f"{block}.bn{number}", step)
    if stride > 1 or x.shape != y.shape:
        x = port.conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
    return layers.Activation("relu")(layers.Add()([x, y]))
