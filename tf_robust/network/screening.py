"""Refuses a model file that would do more than compute, before anything in it runs.

A SavedModel is a program, whose operations can read and write files and open connections. Loading
one already runs its initialisers, and an attack runs its gradient functions.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
from tensorflow.python.framework import op_def_registry
from tensorflow.python.saved_model.loader_impl import parse_saved_model

from tf_robust.ground.errors import InputError

_OUTSIDE = re.compile(
    "File|Reader|Dataset|Debug|Rpc|Remote|PyFunc|Send|Recv|Save|Restore|ImmutableConst|"
    "VocabRemapping|(De|En)codeProto|XlaCustomCall"
)
"""Operations that reach outside the process, not all of which TensorFlow marks as stateful."""
_STATE_IN_MEMORY = re.compile(
    r"(Var|Assign|ReadVariable|Resource|DestroyResource|TemporaryVariable|DisableCopyOnRead|"
    r"Random|Rng|Stateless|Stateful|(Parameterized)?TruncatedNormal|Multinomial|NonDeterministic|"
    r"SampleDistorted|TensorArray|Stack|Lookup|(Anonymous)?(Mutable(Dense)?)?HashTable|"
    r"InitializeTable|Cudnn|CheckNumerics)\w*|"
    r"If|While|Case|Assert|Print|PrintV2|Empty|DeepCopy|GuaranteeConst|DeviceIndex|XlaCallModule"
)
"""The stateful operations that are allowed. Any other may have effects that we do not know."""
_CHECKPOINTS = ("SaveV2", "MergeV2Checkpoints", "ShardedFilename", "RestoreV2")
_PRINTS = (b"", b"stdout", b"stderr", b"log(info)", b"log(warning)", b"log(error)")

_LAYERS_WITH_CODE = ("Lambda", "__lambda__", "TFSMLayer", "KerasLayer", "TorchModuleWrapper")
_ARITHMETIC = re.compile(
    r"(compat\.v[12]\.)?((__operators__|math|nn|linalg|image)\.[a-z]\w*|"
    r"cast|clip_by_value|concat|convert_to_tensor|einsum|expand_dims|gather|identity|norm|pad|"
    r"reshape|reverse|shape|split|squeeze|stack|tile|transpose|unstack|where|zeros_like|ones_like)"
)
"""The TensorFlow functions that a Keras 2 file may call by name."""


def check_saved_model(folder: Path) -> None:
    """Raises InputError if the SavedModel in `folder` can touch a file or the network.

    The one exception is the code that every SavedModel has for its own variables. The part that
    saves them must never run, and the part that restores them only in loading.
    """
    try:
        program = parse_saved_model(str(folder))
    except OSError as error:
        raise InputError(f"The SavedModel {folder} cannot be loaded: {error}") from error
    for meta in program.meta_graphs:
        if found := next(_Program(meta).offences(), None):
            raise InputError(
                f"The SavedModel {folder} holds the operation {found}, which can touch files or "
                "the network, so nothing in it was run. Export it again without that operation, "
                "or give the Keras model instead."
            )


def check_keras_config(config: Any, path: Path) -> None:
    """Raises InputError if building the layers of a Keras 2 file would run code that it chose."""
    pending = [config]
    while pending:
        entry = pending.pop()
        if isinstance(entry, dict) and (found := _code_in(entry)):
            raise InputError(
                f"{path} holds {found}, which can run any code, so it was not loaded. If you trust "
                "the file, load it yourself and pass the model to tf_robust in Python."
            )
        if isinstance(entry, dict | list):
            pending += entry.values() if isinstance(entry, dict) else entry


def check_hdf5(file: h5py.File, path: Path) -> None:
    """Raises InputError if an HDF5 file would have its weights read from other files."""

    def outside(name: str, link: Any) -> str | None:
        if not isinstance(link, h5py.HardLink):
            return name
        item = file[name]
        borrowed = isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
        return name if borrowed else None

    if name := file.visititems_links(outside):
        raise InputError(
            f"{path} takes {name} from another file, so it was not loaded. Save the model whole."
        )


def _code_in(entry: dict[str, Any]) -> str | None:
    kind, settings = entry.get("class_name"), entry.get("config")
    settings = settings if isinstance(settings, dict) else {}
    if str(kind).rpartition(">")[2] in _LAYERS_WITH_CODE:
        return f"a {kind} layer"
    module = entry.get("module")
    if module and not re.fullmatch(
        r"(tf_)?keras(\.src)?(\.(layers|engine|initializers|regularizers|constraints|activations|mixed_precision|models)\b.*)?",
        str(module),
    ):
        return f"a reference to the module {module}"
    if kind in ("TFOpLambda", "SlicingOpLambda"):
        function = str(settings.get("function"))
        return None if _ARITHMETIC.fullmatch(function) else f"a call of tf.{function}"
    if kind == "TensorFlowOpLayer":
        operation = str(settings.get("node_def", {}).get("op"))
        harmless = _is_harmless(operation) and not operation.startswith("Print")
        return None if harmless else f"the operation {operation}"
    if kind in ("InstanceMethod", "ClassMethod"):
        return f"a call of the method {settings.get('attr_name') or settings.get('method_name')}"
    return None


def _is_harmless(operation: str) -> bool:
    definition = op_def_registry.get(operation)
    if definition is None or _OUTSIDE.search(operation):
        return False
    return not definition.is_stateful or bool(_STATE_IN_MEMORY.fullmatch(operation))


class _Program:
    """The graph and the functions of one SavedModel, and which of them can set off which."""

    def __init__(self, meta: Any) -> None:
        self._meta, graph = meta, meta.graph_def
        self._nodes: dict[str, list[Any]] = {}
        for node in graph.node:
            self._nodes.setdefault(node.name, []).append(node)
        for function in graph.library.function:
            self._nodes.setdefault(function.signature.name, []).extend(function.node_def)
        self._functions = {function.signature.name for function in graph.library.function}

    def offences(self) -> Iterator[str]:
        """The names of the operations that are not allowed where they are."""
        saver = self._meta.saver_def
        restoring = self._reached([saver.restore_op_name])
        unused = self._functions - restoring - self._reached([saver.save_tensor_name])
        running = self._reached([*self._entries(), *unused])
        for name, nodes in self._nodes.items():
            for node in nodes:
                if node.op == "RestoreV2":
                    allowed = name not in running and (
                        name not in restoring or self._reads_own_checkpoint(node, name)
                    )
                elif node.op in _CHECKPOINTS:
                    allowed = name not in running and name not in restoring
                elif node.op == "PrintV2":
                    allowed = node.attr["output_stream"].s in _PRINTS
                else:
                    calls = node.op in self._functions and not op_def_registry.get(node.op)
                    allowed = calls or _is_harmless(node.op)
                if not allowed:
                    yield node.op

    def _reads_own_checkpoint(self, node: Any, owner: str) -> bool:
        """Whether the path is the one that the loader supplies, and no constant of the file's."""
        path = node.input[0] if node.input else ""
        if owner in self._functions:
            return ":" not in path  # It is an argument of the function.
        return _node_name(path) == _node_name(self._meta.saver_def.filename_tensor_name)

    def _entries(self) -> Iterator[str]:
        """Everything that a loader or a caller can run, but for the saver."""
        meta = self._meta
        for signature in meta.signature_def.values():
            for output in signature.outputs.values():
                yield output.name
                yield from (part.name for part in output.composite_tensor.components)
        for key in ("saved_model_main_op", "legacy_init_op", "table_initializer"):
            yield from meta.collection_def[key].node_list.value
        yield from meta.object_graph_def.concrete_functions
        yield from (gradient.gradient_func for gradient in meta.graph_def.library.gradient)
        yield from (g.gradient_func for g in meta.graph_def.library.registered_gradients)

    def _reached(self, roots: Iterable[str]) -> set[str]:
        pending, reached = [_node_name(root) for root in roots], set()
        while pending:
            if (name := pending.pop()) in reached or name not in self._nodes:
                continue
            reached.add(name)
            for node in self._nodes[name]:
                pending += [callee for callee in _callees(node) if callee in self._functions]
                if name not in self._functions:
                    pending += map(_node_name, node.input)
        return reached


def _callees(node: Any) -> Iterator[str]:
    yield node.op
    for value in node.attr.values():
        yield value.s.decode(errors="replace")
        yield from (function.name for function in (value.func, *value.list.func))


def _node_name(tensor: str) -> str:
    return tensor.removeprefix("^").partition(":")[0]
