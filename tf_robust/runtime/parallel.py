"""Runs a function of independent examples compiled, and spread over the replicas in scope."""

import itertools
import logging
import math
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_robust.runtime import choices, cluster

_HELPER = futures.ThreadPoolExecutor(1)

_COMPILATION = 2.0**39
"""About how many activations a GPU gets through in the time that it takes to compile a network."""
_FUSION = 2.0**28
"""The same for a CPU, which only compiles the arithmetic between the network's passes."""
_LAUNCH = 2.0**-11
"""What a pass costs however few rows it has, as a share of a compilation."""

_log = logging.getLogger(__name__)


class Effort(NamedTuple):
    """What one call does for each row: so many `passes` of a network with so many `activations`."""

    passes: int
    activations: int


class Sizes:
    """Chooses the batch sizes for code that is compiled anew for each one.

    A batch is padded or cut to a size that is compiled already, until the work that this has wasted
    would have paid for a compilation. No clock is read, so all workers and all runs choose alike.

    Args:
        price: That of a compilation, in activations.
    """

    def __init__(self, price: float) -> None:
        self.known: set[int] = set()
        self._price, self._wasted = price, 0.0

    def choose(self, count: int, most: float, effort: Effort) -> int:
        """The size of the pieces in which to run `count` rows. It is at most `most`, or `count`."""

        def waste(size: int) -> float:
            pieces = math.ceil(count / size)
            padding = (pieces * size - count) * effort.activations / self._price
            return effort.passes * (padding + (pieces - 1) * _LAUNCH)

        if fitting := sorted(size for size in self.known if size <= max(most, count)):
            best = min(fitting, key=waste)
            self._wasted += waste(best)
            if self._wasted < 1:
                return best
        self.known.add(count)
        self._wasted = 0.0
        return count


class Shrinking:
    """Calls `function(batch, *shared)`, in ever smaller pieces for as long as memory runs out.

    The batch and the result are arrays, or nests of them, with a row for each example.

    Attributes:
        most: The largest piece that is still tried.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.most = function, np.inf

    def __call__(self, batch: Any, *shared: Any) -> Any:
        return self._shrinking(batch, *shared)

    def _shrinking(self, batch: Any, *shared: Any) -> Any:
        count = len(tf.nest.flatten(batch)[0])
        while True:
            try:
                if count <= self.most:
                    return self._function(batch, *shared)
                ends = np.linspace(0, count, math.ceil(count / self.most) + 1).astype(int).tolist()
                pieces = [_span(batch, *span) for span in itertools.pairwise(ends)]
                return _joined([self._function(piece, *shared) for piece in pieces])
            except tf.errors.ResourceExhaustedError:
                # A worker that went on alone would leave the others waiting for ever.
                if min(count, self.most) == 1 or cluster.has_workers(tf.distribute.get_strategy()):
                    raise
                self.most = min(count, self.most) // 2
                _log.info("Memory ran out, so this goes on with %d images at once.", self.most)


class Compiled(Shrinking):
    """Calls `function(batch, *shared)` as a graph, through XLA if the runtime and the model allow.

    It is traced once for all batch sizes. XLA does compile each size anew, so `Sizes` chooses them.
    A call returns NumPy arrays.

    Args:
        fused: The function holds XLA parts of its own, and so needs `Sizes` on a CPU too.
    """

    def __init__(self, function: Callable[..., Any], *, fused: bool = False) -> None:
        super().__init__(self._run)
        self._body = function
        self._strategy = tf.distribute.get_strategy()
        self._xla = choices.current().compiles
        fused = fused and choices.current().xla is not False
        self._sizes = Sizes(_COMPILATION if self._xla else _FUSION) if self._xla or fused else None
        self._threads = 2 if not self._xla and self._strategy.num_replicas_in_sync == 1 else 1
        self._graph: Any = None

    def __call__(self, batch: Any, *shared: Any) -> Any:
        values = max(math.prod(array.shape[1:]) for array in tf.nest.flatten(batch))
        # This guess suits a few dozen passes of a network of ResNet-18's size.
        results = self.on_device(batch, *shared, effort=Effort(32, 1000 * values))
        return tf.nest.map_structure(np.array, results)

    def on_device(self, batch: Any, *shared: Any, effort: Effort) -> Any:
        """Like a call, but returns tensors, so that a state can go round without being copied."""
        with choices.true_float32():
            return self._shrinking(batch, effort, *shared)

    def _run(self, batch: Any, effort: Effort, *shared: Any) -> Any:
        batch = tf.nest.map_structure(tf.convert_to_tensor, batch)
        count, replicas = len(tf.nest.flatten(batch)[0]), self._strategy.num_replicas_in_sync
        # Many of a CPU's ops are too small to share out, so two halves keep the cores busier.
        # Halves of one row would not, since some CPUs run a lone image twice.
        size = max(math.ceil(count / (self._threads * replicas)) * replicas, min(count, 2))
        if self._graph is None:
            self._graph = self._trace(take(batch, np.arange(size) % count), shared)
        if self._sizes:
            size = self._sizes.choose(size, self.most / self._threads, effort)

        def run(first: int) -> Any:
            rows = min(size, count - first)
            if rows == size or not (self._sizes or replicas > 1):
                return self._graph(_span(batch, first, first + rows), *shared)
            padded = take(batch, (first + np.arange(size)) % count)
            return _span(self._graph(padded, *shared), 0, rows)

        firsts = range(0, count, size)
        own = math.ceil(len(firsts) / self._threads)
        others = [_HELPER.submit(run, first) for first in firsts[own:]]
        return _joined([*map(run, firsts[:own]), *(other.result() for other in others)])

    def _trace(self, batch: Any, shared: tuple[Any, ...]) -> Any:
        signature = [
            tf.nest.map_structure(lambda a: tf.TensorSpec((None, *a.shape[1:]), a.dtype), batch),
            *(tf.TensorSpec(np.shape(value), np.asarray(value).dtype) for value in shared),
        ]
        compiled = tf.function(self._body, signature, False, jit_compile=self._xla)
        if self._xla and not xla_accepts(compiled, batch, *shared):
            self._xla, self._sizes = False, None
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


def take(batch: Any, rows: np.ndarray) -> Any:
    """Those `rows` of each tensor in `batch`, without leaving the device."""
    return tf.nest.map_structure(lambda array: tf.gather(array, rows), batch)


def _span(batch: Any, first: int, end: int) -> Any:
    return tf.nest.map_structure(lambda a: a if end - first == len(a) else a[first:end], batch)


def _joined(parts: list[Any]) -> Any:
    def join(*arrays: Any) -> Any:
        return tf.concat(arrays, 0) if tf.is_tensor(arrays[0]) else np.concatenate(arrays)

    return tf.nest.map_structure(join, *parts) if parts[1:] else parts[0]
