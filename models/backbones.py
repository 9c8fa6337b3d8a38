"""Pretrained backbones by name, each under a fresh head."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from tf_robust.models import hub, ported_convnets, ported_vits
from tf_robust.models.blocks import Shape, Tensor, classifier
from tf_robust.models.hub import BackboneError
from tf_robust.models.pixels import SCALINGS
from tf_robust.models.porting import Port

Layout = Callable[[Tensor, Port, Mapping[str, Any]], Tensor]

_LAYOUTS: dict[str, Layout] = {
    r"(wide_)?resnet\d+(_2)?|resnext\d+_\d+x\d+d": ported_convnets.resnet,
    r"convnext_[a-z]+": ported_convnets.convnext,
    r"(vit|deit)_(tiny|small|base|large)_patch\d+_(\d+|dinov2)": ported_vits.timm_vit,
    r"vit|dinov2": ported_vits.transformers_vit,
}
"""By the name of the architecture, because some variants differ in nothing that has weights."""

_SIZES = re.compile(r"depths?|dims|layers|embed_dim|num_(heads|classes)|(img|patch)_size|drop_.*")
"""The arguments of a timm model that its weights show, or that do not change its answers."""


def pretrained(
    image_shape: Shape, classes: int, *, name: str = "timm/convnext_pico.d1_in1k"
) -> keras.Model:
    """A published ResNet, ConvNeXt, ViT or DINOv2 with a fresh head, for grey or colour images.

    Args:
        name: A name on the Hugging Face Hub, which may end in `@REVISION`, or a local folder with
            `config.json` and `model.safetensors`.
    """
    config = hub.read_settings(name, hub.CONFIG)
    architecture = str(config.get("architecture") or config.get("model_type"))
    layout = _layout(architecture, config, Port(name, {}))
    mean, deviation = _pixel_statistics(name, config)
    weights = hub.read_weights(hub.locate(name, hub.WEIGHTS))
    # A classifier of the transformers library keeps its backbone under the name of its type.
    port = Port(name, {key.removeprefix(f"{architecture}."): v for key, v in weights.items()})
    images, x = _colour_input(image_shape)
    x = layout(layers.Normalization(mean=mean, variance=[d**2 for d in deviation])(x), port, config)
    port.finish()
    return classifier(images, x, classes, f"pretrained_{architecture}")


def pretrained_resnet18(
    image_shape: Shape, classes: int, *, repository: str = "timm/resnet18.a1_in1k"
) -> keras.Model:
    """timm's ResNet-18 (Wightman et al. 2021) with a fresh head, for RGB images of any size.

    Args:
        repository: On Hugging Face, or a local `.safetensors` file with timm's weight names.
    """
    local = repository.endswith(".safetensors")
    path = Path(repository) if local else hub.locate(repository, hub.WEIGHTS)
    port = Port(repository, hub.read_weights(path))
    images, x = _colour_input(image_shape)
    x = ported_convnets.resnet(SCALINGS["imagenet"](x), port, {})
    port.finish()
    return classifier(images, x, classes, "imagenet_resnet18")


def is_pretrained(name: Any) -> bool:
    """Whether the network that `name` builds starts from published weights."""
    return isinstance(name, str) and (name.startswith("pretrained") or hub.names_backbone(name))


def _layout(architecture: str, config: Mapping[str, Any], port: Port) -> Layout:
    layout = next((v for k, v in _LAYOUTS.items() if re.fullmatch(k, architecture)), None)
    if layout is None:
        raise port.refusal(f"the architecture in its {hub.CONFIG} is {architecture}")
    arguments = dict(config.get("model_args", {}))
    usual = "token" if layout is ported_vits.timm_vit else "avg"
    if (pooling := arguments.pop("global_pool", config.get("global_pool", usual))) != usual:
        raise port.refusal(f"its features are pooled by {pooling!r}")
    if unknown := [key for key in arguments if not _SIZES.fullmatch(key)]:
        raise port.refusal(f"its {hub.CONFIG} sets {', '.join(unknown)}")
    return layout


def _pixel_statistics(name: str, config: Mapping[str, Any]) -> list[list[float]]:
    """The mean and the standard deviation by which the backbone's images were normalised."""
    if "architecture" in config:
        file, keys, settings = hub.CONFIG, ("mean", "std"), config.get("pretrained_cfg", config)
    else:
        file, keys = hub.PREPROCESSOR, ("image_mean", "image_std")
        settings = hub.read_settings(name, file)
        if not settings.get("do_normalize", True):
            settings |= {"image_mean": 0.0, "image_std": 1.0}
    try:
        values = np.array([np.broadcast_to(settings[key], 3) for key in keys], float)
    except (KeyError, TypeError, ValueError) as error:
        raise BackboneError(
            f"The {file} of {name} must give {keys[0]} and {keys[1]} for three channels."
        ) from error
    unit = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    return list((values / (255 * unit)).tolist())


def _colour_input(shape: Shape) -> tuple[Tensor, Tensor]:
    """The model's input, and the same with three channels."""
    if shape[-1] not in (1, 3):
        raise BackboneError(f"A pretrained backbone takes 1 or 3 channels, not {shape[-1]}.")
    images = keras.Input(tuple(shape), name="images")
    return images, images if shape[-1] == 3 else layers.Concatenate()([images] * 3)
