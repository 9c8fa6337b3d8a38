"""Runs a function of independent examples compiled, and spread over the replicas in scope."""

from collections.abc import Callable
from concurrent import futures
from typing import Any

import numpy as np
import tensorflow as tf

from tf_robust import runtime

_HELPER = futures.ThreadPoolExecutor(1)


class Compiled:
    """`function(batch, *shared)`, where `batch` and the result are nests with a row an example.

    It is traced once for all batch sizes. XLA does compile each size anew, so batches are padded
    to a size that it has met before where that wastes little.

    Args:
        fused: The function holds XLA parts of its own, and so needs the padding on a CPU too.
    """

    def __init__(self, function: Callable[..., Any], *, fused: bool = False) -> None:
        self._function = function
        self._strategy = tf.distribute.get_strategy()
        self._xla = runtime.current().compiles
        self._most_waste = 4.0 if self._xla else 1.12 if fused else 1.0
        self._threads = 2 if not self._xla and self._strategy.num_replicas_in_sync == 1 else 1
        self._sizes: set[int] = set()
        self._graph: Any = None

    def __call__(self, batch: Any, *shared: Any) -> Any:
        """Takes and returns NumPy arrays."""
        count = len(tf.nest.flatten(batch)[0])
        size = self._padded_size(count)
        if size > count:
            rows = np.arange(size) % count
            batch = tf.nest.map_structure(lambda array: array[rows], batch)
        if self._graph is None:
            self._graph = self._trace(batch, shared)
        if self._threads == 1:
            parts = [self._graph(batch, *shared)]
        else:
            # Many of the ops are too small to share out, so two halves keep the cores busier.
            halves = [
                tf.nest.map_structure(lambda a, i=i: np.split(a, 2)[i], batch) for i in (0, 1)
            ]
            other = _HELPER.submit(self._graph, halves[1], *shared)
            parts = [self._graph(halves[0], *shared), other.result()]
        return tf.nest.map_structure(lambda *arrays: np.concatenate(arrays)[:count], *parts)

    def _padded_size(self, count: int) -> int:
        parts = self._strategy.num_replicas_in_sync * self._threads
        known = [size for size in self._sizes if count <= size <= count * self._most_waste]
        size: int = min(known, default=-(-count // parts) * parts)
        self._sizes.add(size)
        return size

    def _trace(self, batch: Any, shared: tuple[Any, ...]) -> Any:
        signature = [
            tf.nest.map_structure(lambda a: tf.TensorSpec((None, *a.shape[1:]), a.dtype), batch),
            *(tf.TensorSpec(np.shape(value), np.asarray(value).dtype) for value in shared),
        ]
        compiled = tf.function(self._function, signature, False, jit_compile=self._xla)
        replicas = self._strategy.num_replicas_in_sync
        if replicas == 1:
            return compiled.get_concrete_function()

        def on_replica(batch: Any, *shared: Any) -> Any:
            index = tf.distribute.get_replica_context().replica_id_in_sync_group

            def mine(rows: tf.Tensor) -> tf.Tensor:
                size = tf.shape(rows)[0] // replicas
                return rows[index * size : (index + 1) * size]

            # A function of its own for each replica reads that replica's copy of the weights.
            own = tf.function(lambda *a: self._function(*a), autograph=False, jit_compile=self._xla)
            return own(tf.nest.map_structure(mine, batch), *shared)

        def spread(*arguments: Any) -> Any:
            results = self._strategy.run(
                tf.autograph.experimental.do_not_convert(on_replica), arguments
            )
            return tf.nest.map_structure(lambda parts: self._strategy.gather(parts, 0), results)

        return tf.function(spread, signature, autograph=False).get_concrete_function()


def fuse(function: Callable[..., Any], enabled: bool = True) -> Callable[..., Any]:
    """Has XLA merge a function's passes over its arrays, on a CPU as well.

    XLA's CPU convolutions are slow, but its element-wise code is several times faster than
    TensorFlow's. Compiling takes a moment for each batch size, which only long loops repay.
    """
    return tf.function(function, autograph=False, jit_compile=True) if enabled else function


def loop_body(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps the body of a CPU graph's loop a graph of its own.

    In a graph with cycles, oneDNN's rewrite may meet a max-pooling's gradient before the pooling,
    and then leaves it to a kernel that is ten times slower.
    """
    if runtime.current().compiles or tf.executing_eagerly():
        return function
    body: Callable[..., Any] = tf.function(
        function, autograph=False, experimental_attributes={"_noinline": True}
    )
    return body
