"""ImageNet backbones, whose weights come from Hugging Face."""

import keras
from keras import layers

from tf_robust.models.blocks import Shape, classifier
from tf_robust.models.pixels import SCALINGS
from tf_robust.models.resnets import basic_block, imagenet_stem, stages


def pretrained_resnet18(
    image_shape: Shape, classes: int, *, repository: str = "timm/resnet18.a1_in1k"
) -> keras.Model:
    """timm's ResNet-18 (Wightman et al. 2021) with a fresh head, for RGB images of any size.

    Args:
        repository: On Hugging Face, or a local `.safetensors` file with timm's weight names.
    """
    try:
        import huggingface_hub
        import safetensors.numpy
    except ImportError as error:
        raise ImportError(
            "Pretrained weights need an extra: pip install 'tf-robust[pretrained]'"
        ) from error
    local = repository.endswith(".safetensors")
    weights = safetensors.numpy.load_file(
        repository if local else huggingface_hub.hf_hub_download(repository, "model.safetensors")
    )

    images = keras.Input(tuple(image_shape), name="images")
    x = images if image_shape[-1] == 3 else layers.Concatenate()([images] * 3)
    x = stages(imagenet_stem(SCALINGS["imagenet"](x), 64, "relu"), basic_block, [2] * 4, 64, "relu")
    model = classifier(images, x, classes, "imagenet_resnet18")

    pairs = [("conv1", "bn1")]
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        pairs += [(f"{block}.conv{n}", f"{block}.bn{n}") for n in (1, 2)]
        if f"{block}.downsample.0.weight" in weights:
            pairs.append((f"{block}.downsample.0", f"{block}.downsample.1"))
    convolutions, norms = (
        _as_made(model, kind) for kind in (layers.Conv2D, layers.BatchNormalization)
    )
    for convolution, norm, (kernel, statistics) in zip(convolutions, norms, pairs, strict=True):
        convolution.set_weights([weights[f"{kernel}.weight"].transpose(2, 3, 1, 0)])
        names = ("weight", "bias", "running_mean", "running_var")
        norm.set_weights([weights[f"{statistics}.{name}"] for name in names])
    return model


def _as_made(model: keras.Model, kind: type) -> list[keras.Layer]:
    """The layers of one kind in the order of their making, which Keras numbers their names by."""
    found = [layer for layer in model.layers if isinstance(layer, kind)]
    return sorted(found, key=lambda layer: (len(layer.name), layer.name))
