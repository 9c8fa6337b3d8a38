"""Rebuilds ViT (Dosovitskiy et al. 2021) and DINOv2 (Oquab et al. 2024) for any image size.

Each function takes normalised images and returns the class token after the last LayerNorm.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from keras import layers, ops

from tf_robust.models.blocks import Tensor
from tf_robust.models.porting import Port


class _Keys(NamedTuple):
    """What one library calls the parts of the network. `norms` to `scales` are in a block."""

    patches: str
    class_token: str
    positions: str
    blocks: str
    last_norm: str
    norms: tuple[str, str]
    projections: tuple[str, ...]
    """Those of the queries, keys and values, or the one that makes all three."""
    mixer: str
    mlp: tuple[str, str]
    scales: tuple[str, ...] = ()
    antialias: bool = False
    """Whether the library resizes position embeddings as Pillow resizes images."""


_VIT = _Keys(
    "embeddings.patch_embeddings.projection",
    "embeddings.cls_token",
    "embeddings.position_embeddings",
    "encoder.layer.{}",
    "layernorm",
    ("layernorm_before", "layernorm_after"),
    tuple(f"attention.attention.{part}" for part in ("query", "key", "value")),
    "attention.output.dense",
    ("intermediate.dense", "output.dense"),
)
_DINOV2 = _VIT._replace(
    norms=("norm1", "norm2"),
    mlp=("mlp.fc1", "mlp.fc2"),
    scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
)
_TIMM = _Keys(
    *("patch_embed.proj", "cls_token", "pos_embed", "blocks.{}", "norm"),
    norms=_DINOV2.norms,
    projections=("attn.qkv",),
    mixer="attn.proj",
    mlp=_DINOV2.mlp,
    antialias=True,
)
_TIMM_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16}


def transformers_vit(x: Tensor, port: Port, config: Mapping[str, Any]) -> Tensor:
    """A ViT or a DINOv2 as the transformers library stores it."""
    if (activation := config.get("hidden_act", "gelu")) != "gelu":
        raise port.refusal(f"its activation is {activation}, and not gelu")
    keys, epsilon = (_DINOV2, 1e-6) if config["model_type"] == "dinov2" else (_VIT, 1e-12)
    if "num_hidden_layers" in config:
        last = keys.blocks.format(config["num_hidden_layers"] - 1)
        if not port.has(last):
            raise port.refusal(f"it lacks the weights of {last}")
    heads, epsilon = config.get("num_attention_heads", 12), config.get("layer_norm_eps", epsilon)
    return _encoder(x, port, keys, heads, epsilon, bias=config.get("qkv_bias", True))


def timm_vit(x: Tensor, port: Port, config: Mapping[str, Any]) -> Tensor:
    """A ViT, a DeiT or a DINOv2 as timm stores it."""
    keys = _TIMM._replace(scales=("ls1.gamma", "ls2.gamma")) if port.has("blocks.0.ls1") else _TIMM
    heads = _TIMM_HEADS[config["architecture"].split("_")[1]]
    return _encoder(x, port, keys, config.get("model_args", {}).get("num_heads", heads), 1e-6)


def _encoder(
    x: Tensor, port: Port, keys: _Keys, heads: int, epsilon: float, *, bias: bool = True
) -> Tensor:
    x = _tokens(x, port, keys)
    if x.shape[-1] % heads:
        raise port.refusal(f"its {heads} heads do not divide its width of {x.shape[-1]}")
    for block in port.numbered(keys.blocks):
        for half, norm in enumerate(keys.norms):
            y = port.layer_norm(x, f"{block}.{norm}", epsilon)
            if half:
                y = port.dense(y, f"{block}.{keys.mlp[0]}", "gelu")
            else:
                parts = [port.dense(y, f"{block}.{key}", bias=bias) for key in keys.projections]
                y = _attend(parts if len(parts) == 3 else ops.split(parts[0], 3, 2), heads)
            y = port.dense(y, f"{block}.{keys.mlp[1] if half else keys.mixer}")
            y = port.scaled(y, f"{block}.{keys.scales[half]}") if keys.scales else y
            x = layers.Add()([x, y])
    first = layers.Flatten()(layers.Cropping1D((0, x.shape[1] - 1))(x))
    return port.layer_norm(first, keys.last_norm, epsilon)


def _attend(parts: list[Tensor], heads: int) -> Tensor:
    """Attention without its projections. Those are dense layers, so Muon sees them as matrices."""
    _, count, width = parts[0].shape
    query, key, value = (
        layers.Permute((2, 1, 3))(layers.Reshape((count, heads, width // heads))(part))
        for part in parts
    )
    scores = ops.matmul(query, layers.Permute((1, 3, 2))(key)) * (width // heads) ** -0.5
    mixed = ops.matmul(ops.softmax(scores), value)
    return layers.Reshape((count, width))(layers.Permute((2, 1, 3))(mixed))


def _tokens(x: Tensor, port: Port, keys: _Keys) -> Tensor:
    """Embeds the patches, after resizing the images to the nearest whole number of them.

    Keras has no layer for a class token or for positions. So a patch of zeros goes in front, and
    the projection has a bias for each token, which holds both.
    """
    kernel = port.kernel(keys.patches)
    patch, width = len(kernel), kernel.shape[-1]
    down, across = (max(1, (side + patch // 2) // patch) for side in x.shape[1:3])
    if x.shape[1:3] != (down * patch, across * patch):
        x = layers.Resizing(down * patch, across * patch)(x)
    x = layers.Permute((1, 3, 2, 4))(layers.Reshape((down, patch, across, 3 * patch))(x))
    x = layers.ZeroPadding1D((1, 0))(layers.Reshape((down * across, 3 * patch**2))(x))

    positions = port.take(keys.positions)[0]
    side = math.isqrt(len(positions) - 1)
    if positions.shape != (side**2 + 1, width):
        raise port.refusal(f"{keys.positions} is not for a class token and a square of patches")
    grid = positions[1:].reshape(side, side, width)
    if keys.antialias:
        grid = ops.convert_to_numpy(ops.image.resize(grid, (down, across), "bicubic", True))
    else:
        grid = _cubic(side, across) @ np.tensordot(_cubic(side, down), grid, 1)
    first = positions[0] + port.take(keys.class_token).ravel()
    bias = np.vstack([first, grid.reshape(-1, width) + port.take(f"{keys.patches}.bias")])
    x = layers.EinsumDense("btp,pc->btc", (len(bias), width), bias_axes="tc")(x)
    return port.filled(x, keys.patches, [kernel.reshape(-1, width), bias.astype(np.float32)])


def _cubic(old: int, new: int) -> np.ndarray:
    """The matrix of PyTorch's bicubic resizing along one axis. Keras's has another curve."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    gap = np.abs(taps - centres)
    weights = np.where(
        gap <= 1, (1.25 * gap - 2.25) * gap**2 + 1, -0.75 * (gap - 1) * (gap - 2) ** 2
    )
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix
