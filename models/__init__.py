"""Networks in stock Keras layers, from [0, 1] images of any size to logits.

Each builder takes the image shape and the number of classes.
"""

from collections.abc import Callable

import keras

from tf_robust.models.convnets import small_cnn
from tf_robust.models.heads import encoder_of, last_dense, with_head
from tf_robust.models.pixels import SCALINGS, with_pixels
from tf_robust.models.resnets import preact_resnet18, resnet18, resnet50, resnext29, wide_resnet

ZOO: dict[str, Callable[..., keras.Model]] = {
    builder.__name__: builder
    for builder in (small_cnn, resnet18, resnet50, preact_resnet18, wide_resnet, resnext29)
}

__all__ = ["SCALINGS", "ZOO", "encoder_of", "last_dense", "with_head", "with_pixels", "small_cnn", "resnet18", "resnet50", "preact_resnet18", "wide_resnet", "resnext29"]
