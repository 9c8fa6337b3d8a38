"""Networks in Keras alone, from [0, 1] images of any size to logits.

Each builder in `ZOO` takes the image shape and the number of classes.
"""

from collections.abc import Callable

import keras

from tf_robust.models.backbones import is_pretrained as is_pretrained
from tf_robust.models.backbones import pretrained, pretrained_resnet18
from tf_robust.models.convnets import alexnet, all_conv, densenet, lenet, small_cnn
from tf_robust.models.gaussian import Bayesian, bayesian
from tf_robust.models.heads import encoder_of, last_dense, projector, with_head, with_new_head
from tf_robust.models.hub import BackboneError as BackboneError
from tf_robust.models.hub import names_backbone as names_backbone
from tf_robust.models.pixels import SCALINGS, image_shape_of, with_pixels
from tf_robust.models.resnets import (
    preact_resnet18,
    resnet18,
    resnet50,
    resnext29,
    small_resnet,
    wide_resnet,
)
from tf_robust.models.unets import unet

ZOO: dict[str, Callable[..., keras.Model]] = {
    builder.__name__: builder
    for builder in (
        *(small_cnn, small_resnet, lenet, alexnet, all_conv, densenet),
        *(resnet18, resnet50, preact_resnet18, wide_resnet, resnext29),
        *(pretrained, pretrained_resnet18),
    )
}

__all__ = [
    "SCALINGS",
    "ZOO",
    "Bayesian",
    "alexnet",
    "all_conv",
    "bayesian",
    "densenet",
    "encoder_of",
    "image_shape_of",
    "last_dense",
    "lenet",
    "preact_resnet18",
    "pretrained",
    "pretrained_resnet18",
    "projector",
    "resnet18",
    "resnet50",
    "resnext29",
    "small_cnn",
    "small_resnet",
    "unet",
    "wide_resnet",
    "with_head",
    "with_new_head",
    "with_pixels",
]
