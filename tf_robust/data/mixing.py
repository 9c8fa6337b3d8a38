"""Real and generated images in one stream (Sehwag et al. 2021)."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_robust.data import sources
from tf_robust.data.copies import Seen
from tf_robust.data.pool import Pool
from tf_robust.data.splits import Splits
from tf_robust.data.stream import Stream
from tf_robust.ground.errors import InputError

_MEMORISED = 0.01
"""A proxy with more than this share of a held-out set, pixel for pixel, was made from that set."""

_log = logging.getLogger(__name__)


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
        real: An `(images, labels)` pair, a dataset, or a path as `--data` takes it. If it has
            validation or test images of its own, they are kept out of the generated images.
        generated: The same, or a list of them. Files may be far larger than memory.
        real_share: The weight a, and the real images' share of each batch.
        proxy_weights: How a list of proxies divides the rest. By default, equally.
    """
    if not 0 <= real_share <= 1:
        raise InputError(f"real_share must lie between 0 and 1, not {real_share}.")
    splits = sources.load(real)
    real = splits.train
    proxies = [
        refuse_leaks(as_proxy(source, real), splits)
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


def refuse_leaks(proxy: Pool, real: Splits) -> Pool:
    """Refuses a proxy that was made from validation or test images, and returns what to train on.

    That is the proxy without any stray copies of those images, such as a generator may memorise.
    """
    held = {name: pool for name, pool in real.pools().items() if name != "train"}
    fingerprints = proxy.fingerprints() if held else np.zeros(0, np.uint64)
    copied = np.zeros(len(proxy), bool)
    for name, pool in held.items():
        leaked = np.isin(pool.fingerprints(), fingerprints)
        leaked &= leaked.mean() > _MEMORISED
        if proxy.seen is not None:
            leaked |= proxy.seen.contains(pool)
        if leaked.any():
            # The proxy is not to blame for images that the real training set has as well.
            leaked &= ~Seen.of(real.train).contains(pool)
        if leaked.any():
            raise InputError(
                f"The proxy {proxy.name} holds, or was generated from, {100 * leaked.mean():.3g}% "
                f"of this run's {name} images, which would inflate its scores. Give `generate` "
                "and `train` the same --data and --test_data."
            )
        copied |= Seen.of(pool).contains(proxy)
    if copied.all():
        raise InputError(f"The proxy {proxy.name} holds only copies of this run's held-out images.")
    if not copied.any():
        return proxy
    _log.warning("Leaving out %d copies of held-out images from %s.", copied.sum(), proxy.name)
    return proxy.select(np.flatnonzero(~copied))


def open_pool(source: Any) -> Pool:
    """The training images of a path, or else arrays or a dataset as they are."""
    return sources.load(source).train
