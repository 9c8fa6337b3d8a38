"""Runs a function of independent examples compiled, and spread over the replicas in scope."""

import logging
from collections.abc import Callable
from concurrent import futures
from typing import Any

import numpy as np
import tensorflow as tf

from tf_robust.runtime import choices, cluster

_HELPER = futures.ThreadPoolExecutor(1)

_log = logging.getLogger(__name__)


class Shrinking:
    """Calls `function(batch, *shared)`, in ever smaller pieces for as long as memory runs out.

    The batch and the result are NumPy arrays, or nests of them, with a row for each example.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._most = function, np.inf

    def __call__(self, batch: Any, *shared: Any) -> Any:
        count = len(tf.nest.flatten(batch)[0])
        while True:
            try:
                if count <= self._most:
                    return self._function(batch, *shared)
                pieces = _split(batch, int(np.ceil(count / self._most)))
                return _joined([self._function(piece, *shared) for piece in pieces])
            except tf.errors.ResourceExhaustedError:
                # A worker that went on alone would leave the others waiting for ever.
                if min(count, self._most) == 1 or cluster.has_workers(tf.distribute.get_strategy()):
                    raise
                self._most = min(count, self._most) // 2
                _log.info("Memory ran out, so this goes on with %d images at once.", self._most)


class Compiled(Shrinking):
    """Calls `function(batch, *shared)` as a graph, through XLA if the runtime and the model allow.

    It is traced once for all batch sizes. XLA does compile each size anew, so batches are padded
    to a size that it has met before where that wastes little.

    Args:
        fused: The function holds XLA parts of its own, and so needs the padding on a CPU too.
    """

    def __init__(self, function: Callable[..., Any], *, fused: bool = False) -> None:
        super().__init__(self._run)
        self._body = function
        self._strategy = tf.distribute.get_strategy()
        self._xla = choices.current().compiles
        self._most_waste = 4.0 if self._xla else 1.12 if fused else 1.0
        self._threads = 2 if not self._xla and self._strategy.num_replicas_in_sync == 1 else 1
        self._sizes: set[int] = set()
        self._graph: Any = None

    def _run(self, batch: Any, *shared: Any) -> Any:
        count = len(tf.nest.flatten(batch)[0])
        size = self._padded_size(count)
        if size > count:
            rows = np.arange(size) % count
            batch = tf.nest.map_structure(lambda array: array[rows], batch)
        with choices.true_float32():
            if self._graph is None:
                self._graph = self._trace(batch, shared)
            if self._threads == 1:
                parts = [self._graph(batch, *shared)]
            else:
                # Many of the ops are too small to share out, so two halves keep the cores busier.
                first, second = _split(batch, 2)
                other = _HELPER.submit(self._graph, second, *shared)
                parts = [self._graph(first, *shared), other.result()]
            return tf.nest.map_structure(lambda array: array[:count], _joined(parts))

    def _padded_size(self, count: int) -> int:
        parts = self._strategy.num_replicas_in_sync * self._threads
        limit = min(count * self._most_waste, self._most)
        known = [size for size in self._sizes if count <= size <= limit]
        size: int = min(known, default=-(-count // parts) * parts)
        self._sizes.add(size)
        return size

    def _trace(self, batch: Any, shared: tuple[Any, ...]) -> Any:
        signature = [
            tf.nest.map_structure(lambda a: tf.TensorSpec((None, *a.shape[1:]), a.dtype), batch),
            *(tf.TensorSpec(np.shape(value), np.asarray(value).dtype) for value in shared),
        ]
        compiled = tf.function(self._body, signature, False, jit_compile=self._xla)
        if self._xla and not xla_accepts(compiled, batch, *shared):
            self._xla, self._most_waste = False, 1.0
            compiled = tf.function(self._body, signature, False)
        replicas = self._strategy.num_replicas_in_sync
        if replicas == 1:
            return compiled.get_concrete_function()

        def on_replica(batch: Any, *shared: Any) -> Any:
            index = tf.distribute.get_replica_context().replica_id_in_sync_group

            def mine(rows: tf.Tensor) -> tf.Tensor:
                size = tf.shape(rows)[0] // replicas
                return rows[index * size : (index + 1) * size]

            # A function of its own for each replica reads that replica's copy of the weights.
            own = tf.function(lambda *a: self._body(*a), autograph=False, jit_compile=self._xla)
            return own(tf.nest.map_structure(mine, batch), *shared)

        def spread(*arguments: Any) -> Any:
            results = self._strategy.run(
                tf.autograph.experimental.do_not_convert(on_replica), arguments
            )
            return tf.nest.map_structure(lambda parts: self._strategy.gather(parts, 0), results)

        return tf.function(spread, signature, autograph=False).get_concrete_function()


def xla_accepts(compiled: Any, *arguments: Any) -> bool:
    """Whether XLA has every op of a `tf.function(jit_compile=True)`. Nothing is run to find out."""
    arguments = tf.nest.map_structure(tf.convert_to_tensor, arguments)
    lower = compiled.experimental_get_compiler_ir(*arguments)
    try:
        lower(stage="hlo_serialized")
    except (ValueError, tf.errors.OpError) as error:
        _log.info("XLA cannot compile this model, so it runs as a plain graph.")
        _log.debug("%s", error)
        return False
    return True


def fuse(function: Callable[..., Any], enabled: bool = True) -> Callable[..., Any]:
    """Has XLA merge a function's passes over its arrays, on a CPU as well.

    XLA's CPU convolutions are slow, but its element-wise code is several times faster than
    TensorFlow's. Compiling takes a moment for each batch size, which only long loops repay.
    """
    if not enabled or choices.current().xla is False:
        return function
    fused: Callable[..., Any] = tf.function(function, autograph=False, jit_compile=True)
    return fused


def loop_body(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps the body of a CPU graph's loop a graph of its own.

    In a graph with cycles, oneDNN's rewrite may meet a max-pooling's gradient before the pooling,
    and then leaves it to a kernel that is ten times slower.
    """
    if choices.current().compiles or tf.executing_eagerly():
        return function
    body: Callable[..., Any] = tf.function(
        function, autograph=False, experimental_attributes={"_noinline": True}
    )
    return body


def _split(batch: Any, count: int) -> list[Any]:
    columns = [np.array_split(array, count) for array in tf.nest.flatten(batch)]
    return [tf.nest.pack_sequence_as(batch, list(piece)) for piece in zip(*columns, strict=True)]


def _joined(parts: list[Any]) -> Any:
    return tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *parts)
