"""Tiny checkpoints in the published layouts, with their features worked out in float64 NumPy.

Each network here invents its weights as it runs. Maps are (image, channel, row, column).
"""

import json
import math

import numpy as np
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy import special

MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.25])


class Weights(dict):
    def new(self, name, *shape, centre=0.0, spread=0.2):
        rng = np.random.default_rng(len(self))
        self[name] = rng.normal(centre, spread, shape).astype(np.float32)
        return self[name].astype(np.float64)

    def conv(self, x, key, filters, size, stride=1, pad=0, groups=1, bias=False):
        inputs = x.shape[1] // groups
        kernel = self.new(f"{key}.weight", filters, inputs, size, size, spread=inputs**-0.5 / size)
        parts = zip(
            np.split(windows(x, size, stride, pad), groups, 1),
            np.split(kernel, groups),
            strict=True,
        )
        y = np.concatenate([np.einsum("nchwij,ocij->nohw", *part) for part in parts], 1)
        return y + self.new(f"{key}.bias", filters)[:, None, None] if bias else y

    def linear(self, x, key, width):
        weight = self.new(f"{key}.weight", width, x.shape[-1], spread=x.shape[-1] ** -0.5)
        return x @ weight.T + self.new(f"{key}.bias", width)

    def affine(self, x, key):
        scale = self.new(f"{key}.weight", x.shape[-1], centre=1)
        return x * scale + self.new(f"{key}.bias", x.shape[-1])

    def layer_norm(self, x, key, epsilon=1e-6):
        x = x - x.mean(-1, keepdims=True)
        return self.affine(x / np.sqrt(x.var(-1, keepdims=True) + epsilon), key)

    def batch_norm(self, x, key):
        self[f"{key}.num_batches_tracked"] = np.array(7)
        x = last(x) - self.new(f"{key}.running_mean", x.shape[1])
        variance = self.new(f"{key}.running_var", x.shape[-1], centre=1)
        return first(self.affine(x / np.sqrt(variance + 1e-5), key))

    def mlp(self, x, up, down):
        y = self.linear(x, up, 2 * x.shape[-1])
        return self.linear(y * special.ndtr(y), down, x.shape[-1])


def last(x):
    return np.moveaxis(x, 1, -1)


def first(x):
    return np.moveaxis(x, -1, 1)


def windows(x, size, stride, pad, fill=0.0):
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=fill)
    return sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]


def resnet(w, x, bottleneck=False):
    x = w.batch_norm(w.conv(x, "conv1", 4, 7, 2, 3), "bn1").clip(0)
    x = windows(x, 3, 2, 1, -np.inf).max((4, 5))
    for stage, index in [(1, 0), (2, 0), (2, 1), (3, 0), (4, 0)]:
        key, stride, width = f"layer{stage}.{index}", 1 + (stage > 1 and not index), 2 + 2 * stage
        plan = [(width, 3, stride, 1, 1), (width, 3, 1, 1, 1)]
        if bottleneck:
            plan = [(width, 1, 1, 0, 1), (width, 3, stride, 1, 1), (2 * width, 1, 1, 0, 1)]
        y = x
        for n, options in enumerate(plan, 1):
            y = w.batch_norm(w.conv(y, f"{key}.conv{n}", *options), f"{key}.bn{n}")
            y = y.clip(0) if n < len(plan) else y
        if y.shape[1] != x.shape[1]:
            x = w.conv(x, f"{key}.downsample.0", y.shape[1], 1, stride)
            x = w.batch_norm(x, f"{key}.downsample.1")
        x = (x + y).clip(0)
    w.linear(x.mean((2, 3)), "fc", 5)
    return x.mean((2, 3))


def convnext(w, x):
    x = w.layer_norm(last(w.conv(x, "stem.0", 6, 4, 4, bias=True)), "stem.1")
    for stage, depth in enumerate((1, 2, 0, 0)):
        width = 6 + 2 * stage
        if stage:
            x = first(w.layer_norm(x, f"stages.{stage}.downsample.0"))
            x = last(w.conv(x, f"stages.{stage}.downsample.1", width, 2, 2, bias=True))
        for key in (f"stages.{stage}.blocks.{index}" for index in range(depth)):
            y = last(w.conv(first(x), f"{key}.conv_dw", width, 7, 1, 3, width, bias=True))
            y = w.mlp(w.layer_norm(y, f"{key}.norm"), f"{key}.mlp.fc1", f"{key}.mlp.fc2")
            x = x + y * w.new(f"{key}.gamma", width, centre=0.5)
    # The small ConvNeXts store these as 1×1 convolutions.
    w["stages.0.blocks.0.mlp.fc1.weight"] = w["stages.0.blocks.0.mlp.fc1.weight"][..., None, None]
    return w.layer_norm(x.mean((1, 2)), "head.norm")


def bicubic(rows, count):
    """Cubic convolution (Keys 1981) with a = -0.75 along the first axis, with repeated edges."""

    def curve(t, a=-0.75):
        return np.polyval([a + 2, -a - 3, 0, 1] if t <= 1 else [a, -5 * a, 8 * a, -4 * a], t)

    def at(place):
        near = range(math.floor(place) - 1, math.floor(place) + 3)
        return sum(curve(abs(place - i)) * rows[min(max(i, 0), len(rows) - 1)] for i in near)

    return np.array([at((i + 0.5) * len(rows) / count - 0.5) for i in range(count)])


def tokens(w, x, patches, token, positions):
    x = last(w.conv(x, patches, 12, 8, 8, bias=True))
    table = w.new(positions, 1, 10, 12)[0]
    grid = bicubic(table[1:].reshape(3, 3, 12), x.shape[1]).swapaxes(0, 1)
    grid = bicubic(grid, x.shape[2]).swapaxes(0, 1)
    if positions == "pos_embed":  # timm resizes as Pillow does.
        planes = map(Image.fromarray, np.float32(table[1:].T.reshape(12, 3, 3)))
        grid = np.dstack([plane.resize(x.shape[2:0:-1], Image.BICUBIC) for plane in planes])
    x = (x + grid).reshape(len(x), -1, 12)
    return np.concatenate([np.repeat(w.new(token, 1, 1, 12) + table[0], len(x), 0), x], 1)


def attention(*parts):
    heads = zip(*(np.split(part, 3, -1) for part in parts), strict=True)
    return np.concatenate(
        [special.softmax(q @ k.swapaxes(1, 2) / 2, -1) @ v for q, k, v in heads], -1
    )


def vit(w, x, dino=False):
    root = "" if dino else "vit."
    names = ("patch_embeddings.projection", "cls_token", "position_embeddings")
    x = tokens(w, x, *(f"{root}embeddings.{name}" for name in names))
    norms = ("norm1", "norm2") if dino else ("layernorm_before", "layernorm_after")
    mlp = ("mlp.fc1", "mlp.fc2") if dino else ("intermediate.dense", "output.dense")
    for key in (f"{root}encoder.layer.{index}." for index in range(2)):
        y = w.layer_norm(x, key + norms[0], 1e-2)
        parts = [
            w.linear(y, f"{key}attention.attention.{p}", 12) for p in ("query", "key", "value")
        ]
        y = w.linear(attention(*parts), f"{key}attention.output.dense", 12)
        x = x + y * (w.new(f"{key}layer_scale1.lambda1", 12) if dino else 1)
        y = w.mlp(w.layer_norm(x, key + norms[1], 1e-2), key + mlp[0], key + mlp[1])
        x = x + y * (w.new(f"{key}layer_scale2.lambda1", 12) if dino else 1)
    w.new("embeddings.mask_token" if dino else "classifier.weight", 1, 12)
    return w.layer_norm(x, f"{root}layernorm", 1e-2)[:, 0]


def timm_vit(w, x):
    x = tokens(w, x, "patch_embed.proj", "cls_token", "pos_embed")
    parts = np.split(w.linear(w.layer_norm(x, "blocks.0.norm1"), "blocks.0.attn.qkv", 36), 3, -1)
    x = x + w.linear(attention(*parts), "blocks.0.attn.proj", 12) * w.new("blocks.0.ls1.gamma", 12)
    y = w.mlp(w.layer_norm(x, "blocks.0.norm2"), "blocks.0.mlp.fc1", "blocks.0.mlp.fc2")
    return w.layer_norm(x + y * w.new("blocks.0.ls2.gamma", 12), "norm")[:, 0]


NETWORKS = {
    "resnet18": resnet,
    "wide_resnet50_2": lambda w, x: resnet(w, x, bottleneck=True),
    "convnext_pico": convnext,
    "vit_tiny_patch8_24": timm_vit,
    "vit": vit,
    "dinov2": lambda w, x: vit(w, x, dino=True),
}


def write(folder, architecture, images, edit=None, **settings):
    """Writes a checkpoint into `folder`, and returns its features of `images`."""
    weights = Weights()
    features = NETWORKS[architecture](weights, first((images - MEAN) / STD))
    folder.mkdir(parents=True)
    if architecture in ("vit", "dinov2"):
        config = {"model_type": architecture, "num_attention_heads": 3, "layer_norm_eps": 1e-2}
        pixels = {"image_mean": list(MEAN), "image_std": list(STD)}
        (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    else:
        pixels = {"mean": list(MEAN), "std": list(STD)}
        config = {"architecture": architecture, "pretrained_cfg": pixels}
    (folder / "config.json").write_text(json.dumps(config | settings))
    if edit:
        edit(weights)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return features
