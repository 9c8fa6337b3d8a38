"""Steps into a model's layers for the length of one forward pass, and leaves them as they were.

This is how a user's own float32 model, subclassed ones included, gets bfloat16, folded
BatchNorm and per-replica noise without being rebuilt. Under a distribution strategy each replica
traces in a thread of its own, so the hooks are counted and the active handler is per thread.
"""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from tf_robust.ground.rng import Rng

Handler = Callable[..., Any]
"""Called with a layer, its own `call`, and that call's arguments."""

_handler: contextvars.ContextVar[Handler | None] = contextvars.ContextVar("handler", default=None)
_rng: contextvars.ContextVar[Rng | None] = contextvars.ContextVar("rng", default=None)

_ABSENT = object()
_users: collections.Counter[tuple[int, str]] = collections.Counter()
_originals: dict[tuple[int, str], Any] = {}


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """`model` and every layer inside it, at any depth."""
    return list(model._flatten_layers())


@contextlib.contextmanager
def intercepted(layers: Iterable[keras.Layer], handler: Handler | None) -> Iterator[None]:
    """Sends each call of `layers` to `handler`, if there is one."""
    hooks = [(layer, "call", functools.partial(_call, layer, layer.call)) for layer in layers]
    with _replaced(hooks), _set(_handler, handler):
        yield


@contextlib.contextmanager
def in_float32(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """Suspends the mixed-precision policy of any of `layers` that has one."""
    float32 = keras.DTypePolicy("float32")
    mixed = [layer for layer in layers if layer.dtype_policy.name.startswith("mixed_")]
    with _replaced([(layer, "_dtype_policy", float32) for layer in mixed]):
        yield


def synchronized(layers: Iterable[keras.Layer]) -> contextlib.AbstractContextManager[None]:
    """Has each BatchNorm among `layers` take its statistics over all replicas."""
    norms = [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization)]
    return _replaced([(norm, "synchronized", True) for norm in norms])


@contextlib.contextmanager
def seeded(layers: Iterable[keras.Layer], rng: Rng) -> Iterator[None]:
    """Has dropout and other random `layers` draw from `rng`.

    Their own generators give every replica the same noise.
    """
    hooks = [
        (value, "next", functools.partial(_next_seed, value.next))
        for layer in layers
        for value in vars(layer).values()
        if isinstance(value, keras.random.SeedGenerator)
    ]
    with _replaced(hooks), _set(_rng, rng):
        yield


@contextlib.contextmanager
def sampling(layers: list[keras.Layer], rng: Rng) -> Iterator[None]:
    """Has Bayesian `layers` draw their weights from `rng`, in inference too."""
    with _replaced([(layer, "sampling", True) for layer in layers]), seeded(layers, rng):
        yield


def _call(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    handler = _handler.get()
    return handler(layer, call, *args, **kwargs) if handler else call(*args, **kwargs)


def _next_seed(own_next: Callable[..., Any], ordered: bool = True) -> Any:
    rng = _rng.get()
    return rng.seed() if rng else own_next(ordered)


@contextlib.contextmanager
def _set(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def _replaced(attributes: list[tuple[Any, str, Any]]) -> Iterator[None]:
    """Sets attributes until the last thread that asked for them is done."""
    for owner, name, value in attributes:
        key = (id(owner), name)
        if not _users[key]:
            _originals[key] = vars(owner).get(name, _ABSENT)
            vars(owner)[name] = value
        _users[key] += 1
    try:
        yield
    finally:
        for owner, name, _ in attributes:
            key = (id(owner), name)
            _users[key] -= 1
            if not _users[key]:
                del _users[key], vars(owner)[name]
                if (original := _originals.pop(key)) is not _ABSENT:
                    vars(owner)[name] = original
