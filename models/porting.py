"""Makes stock Keras layers from PyTorch's weights, and accounts for every one of those."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from keras import layers

from tf_robust.models import blocks
from tf_robust.models.blocks import Tensor
from tf_robust.models.hub import BackboneError

_NOT_FOR_FEATURES = re.compile(
    r"(fc|head|head\.fc|classifier|pooler\.dense)\.(weight|bias)|.*(num_batches_tracked|mask_token)"
)
"""The old head, and what only pretraining used."""


class Port:
    """The weights of the checkpoint `name`. Its methods apply a layer that holds some of them.

    A `key` is the name of a PyTorch module, and the layer's sizes are those of its weights.
    """

    def __init__(self, name: str, weights: Mapping[str, np.ndarray]) -> None:
        self.name = name
        self._left = {k: v for k, v in weights.items() if not _NOT_FOR_FEATURES.fullmatch(k)}

    def has(self, key: str) -> bool:
        """Whether an unused weight has this name, or belongs to a module of this name."""
        return any(f"{name}.".startswith(f"{key}.") for name in self._left)

    def numbered(self, pattern: str, start: int = 0) -> Iterator[str]:
        """The keys that `pattern` gives for the numbers from `start` on, while they exist."""
        return itertools.takewhile(self.has, map(pattern.format, itertools.count(start)))

    def take(self, name: str) -> np.ndarray:
        if name not in self._left:
            raise self.refusal(f"it lacks the weight {name}")
        return self._left.pop(name).astype(np.float32)

    def finish(self) -> None:
        """Refuses a checkpoint that has weights which no layer took."""
        if names := sorted(self._left):
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise self.refusal(f"its layout has no place for {', '.join(names[:3])}{more}")

    def refusal(self, cause: str) -> BackboneError:
        return BackboneError(
            f"The backbone {self.name} cannot be loaded, because {cause}. The layouts that load "
            "are timm's plain ResNet, ResNeXt and ConvNeXt, and the ViT and DINOv2 of timm or "
            "transformers."
        )

    def filled(self, outputs: Tensor, key: str, values: Sequence[np.ndarray]) -> Tensor:
        """Gives `values` to the layer that made `outputs`, and returns those."""
        layer = outputs._keras_history.operation
        found, needed = ([tuple(v.shape) for v in each] for each in (values, layer.weights))
        if found != needed:
            raise self.refusal(f"{key} has weights of shapes {found}, where {needed} would fit")
        layer.set_weights(values)
        return outputs

    def kernel(self, key: str) -> np.ndarray:
        """A convolution's kernel, with its axes in Keras's order."""
        weight = self.take(f"{key}.weight")
        if weight.ndim != 4:
            raise self.refusal(f"{key} is not a convolution")
        return weight.transpose(2, 3, 1, 0)

    def conv_norm(self, x: Tensor, key: str, norm: str, stride: int = 1) -> Tensor:
        """A padded convolution without a bias, and the BatchNorm `norm` after it."""
        kernel = self.kernel(key)
        size, _, inputs, filters = kernel.shape
        x = blocks.conv(x, filters, size, stride, groups=max(x.shape[-1] // inputs, 1))
        parts = ("weight", "bias", "running_mean", "running_var")
        values = [self.take(f"{norm}.{part}") for part in parts]
        return self.filled(blocks.norm(self.filled(x, key, [kernel])), norm, values)

    def patches(self, x: Tensor, key: str, size: int) -> Tensor:
        """A convolution whose stride is its `size`."""
        kernel = self.kernel(key)
        x = layers.Conv2D(kernel.shape[-1], size, size)(x)
        return self.filled(x, key, [kernel, self.take(f"{key}.bias")])

    def depthwise(self, x: Tensor, key: str) -> Tensor:
        kernel = self.kernel(key).swapaxes(2, 3)
        x = layers.DepthwiseConv2D(kernel.shape[0], padding="same")(x)
        return self.filled(x, key, [kernel, self.take(f"{key}.bias")])

    def dense(self, x: Tensor, key: str, activation: Any = None, *, bias: bool = True) -> Tensor:
        """A linear layer, or the 1×1 convolution that computes the same."""
        weight = self.take(f"{key}.weight")
        values = [weight.reshape(len(weight), -1).T, *([self.take(f"{key}.bias")] if bias else [])]
        return self.filled(layers.Dense(len(weight), activation, bias)(x), key, values)

    def layer_norm(self, x: Tensor, key: str, epsilon: float) -> Tensor:
        values = [self.take(f"{key}.{part}") for part in ("weight", "bias")]
        return self.filled(layers.LayerNormalization(epsilon=epsilon)(x), key, values)

    def scaled(self, x: Tensor, name: str) -> Tensor:
        """A learnt factor for each channel. Keras has that as a depthwise convolution of size 1."""
        rank = len(x.shape) - 2
        kind = layers.DepthwiseConv2D if rank == 2 else layers.DepthwiseConv1D
        factors = self.take(name).reshape(*(1,) * rank, -1, 1)
        return self.filled(kind(1, use_bias=False)(x), name, [factors])
