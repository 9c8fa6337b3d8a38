"""Real and generated images in one stream (Sehwag et al. 2021)."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_robust.data import datasets, sources, splits
from tf_robust.data.pool import Pool
from tf_robust.data.stream import Stream
from tf_robust.ground.errors import InputError


def mix(
    real: Any,
    generated: Any,
    real_share: float = 0.4,
    proxy_weights: Sequence[float] | None = None,
) -> Stream:
    """The stream for a·L(real) + (1 - a)·L(generated), to pass to any trainer's `fit`.

    Every batch, and every replica's slice of it, holds the same shares. An epoch is one pass over
    the real images.

    Args:
        real: An `(images, labels)` pair, a dataset, or a path as `--data` takes it.
        generated: The same, or a list of them. Files may be far larger than memory.
        real_share: The weight a, and the real images' share of each batch.
        proxy_weights: How a list of proxies divides the rest. By default, equally.
    """
    if not 0 <= real_share <= 1:
        raise InputError(f"real_share must lie between 0 and 1, not {real_share}.")
    real = open_pool(real)
    proxies = [
        as_proxy(source, real)
        for source in (generated if isinstance(generated, list) else [generated])
    ]
    weights = np.array([1.0] * len(proxies) if proxy_weights is None else proxy_weights, float)
    if not proxies or weights.shape != (len(proxies),) or not (weights > 0).all():
        raise InputError(f"{len(proxies)} proxies need as many positive weights, not {weights}.")
    return Stream([real, *proxies], [real_share, *(1 - real_share) * weights / weights.sum()])


def as_proxy(source: Any, real: Pool) -> Pool:
    """Opens `source`, and refuses it unless its images and classes match those of `real`."""
    proxy = open_pool(source)
    if proxy.image_shape != real.image_shape:
        raise InputError(
            f"The proxy {proxy.name} has images of shape {proxy.image_shape}, but the real images "
            f"have {real.image_shape}. Generate it at the size that you train at."
        )
    if real.labels is None:
        return proxy
    proxy = proxy.aligned(real.class_count, real.classes)
    if missing := np.setdiff1d(real.labels, proxy.require_labels()).tolist():
        names = [real.classes[index] for index in missing] if real.classes else missing
        raise InputError(f"The proxy {proxy.name} has no images of the classes {names}.")
    return proxy


def refuse_leaks(proxy: Pool, real: splits.Splits) -> None:
    """Refuses a proxy that holds validation or test images, or whose generator has seen them."""
    known = np.concatenate([splits.compared(proxy), *([] if proxy.seen is None else [proxy.seen])])
    known = np.setdiff1d(known, splits.compared(real.train))
    for name, pool in (("validation", real.validation), ("test", real.test)):
        if (
            pool
            and (share := np.isin(splits.compared(pool), known).mean()) > splits.TWINS_BY_CHANCE
        ):
            raise InputError(
                f"The proxy {proxy.name} holds, or was generated from, {share:.0%} of this run's "
                f"{name} images, which would inflate its scores. Give `generate` and `train` the "
                "same --data and --test_data."
            )


def open_pool(source: Any) -> Pool:
    """The training images of a path, or else arrays or a dataset as they are."""
    if isinstance(source, str | os.PathLike):
        return sources.load(source).train
    return datasets.as_pool(source)
