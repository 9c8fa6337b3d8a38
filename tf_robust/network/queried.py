"""Models that can only be asked for their scores: LiteRT and ONNX files, and plain functions."""

import importlib
import json
import os
import threading
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_robust import models
from tf_robust.ground import files
from tf_robust.ground.errors import InputError
from tf_robust.ground.quiet import without_notices
from tf_robust.network import logits
from tf_robust.network.foreign import Foreign
from tf_robust.network.stored import Stored

SUFFIXES = {".tflite": "litert", ".onnx": "onnx"}
NOTES = "tf_robust.json"
"""Where our own files keep their class names: in LiteRT's archive, or among ONNX's metadata."""

Ask = Callable[[np.ndarray], Any]
"""From a float32 batch to the model's scores, or to several outputs among which they are."""


class Queried(Foreign):
    """A model that runs outside TensorFlow, and so has no gradient.

    Args:
        returns_logits: Whether that is known. Otherwise its scores on some probes decide.
    """

    def __init__(
        self,
        ask: Ask,
        input_shape: Sequence[int | None] | None,
        name: str,
        *,
        returns_logits: bool = False,
    ) -> None:
        reader = _Reader(ask, returns_logits)
        super().__init__(lambda inputs: reader(inputs), (), input_shape, name)

    def first_features(self, inputs: tf.Tensor) -> None:
        return None

    def as_trainable(self) -> Any:
        raise InputError(f"{self.name} has no gradients to train with. Give the Keras model.")


class _Reader:
    """Puts a function of NumPy arrays into a graph, and turns what it returns into logits."""

    def __init__(self, ask: Ask, returns_logits: bool) -> None:
        # Attacks run two halves of a batch at once, which few runtimes allow.
        self._ask, self._returns_logits, self._lock = ask, returns_logits, threading.Lock()
        self._layouts: dict[tuple[int, ...], tuple[int, int, bool]] = {}

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        shape = tuple(inputs.shape[1:])
        if shape not in self._layouts:
            with tf.init_scope():
                self._layouts[shape] = self._layout(shape)
        index, width, probabilities = self._layouts[shape]

        def scores(batch: np.ndarray) -> np.ndarray:
            with self._lock:
                return np.asarray(tf.nest.flatten(self._outputs(batch))[index], np.float32)

        found = tf.numpy_function(scores, [tf.stop_gradient(inputs)], tf.float32)
        found = tf.ensure_shape(found, (inputs.shape[0], width))
        return logits.as_logits(found, probabilities=probabilities)

    def _outputs(self, batch: np.ndarray) -> Any:
        found = self._ask(batch)
        # A list may be the rows of one array, which it is if it holds no arrays itself.
        return np.asarray(found) if isinstance(found, list) and np.ndim(found[0]) < 2 else found

    def _layout(self, shape: tuple[int, ...]) -> tuple[int, int, bool]:
        """Which output holds the scores, how many those are, and whether they are probabilities."""
        probes = logits.probe_images((1, 1, int(np.prod(shape)))).numpy().reshape(-1, *shape)
        outputs = tf.nest.map_structure(lambda x: tf.constant(np.asarray(x)), self._outputs(probes))
        scores = tf.nest.flatten(outputs)[index := logits.scores_index(outputs)].numpy()
        single = scores.shape[1] == 1 and logits.in_unit_range(scores)
        probabilities = not self._returns_logits and (single or logits.are_probabilities(scores))
        return index, scores.shape[1], probabilities


def names_one(model: Any) -> bool:
    """Whether `model` is a file or a function that can only be queried."""
    if isinstance(model, str | os.PathLike):
        return Path(model).suffix.lower() in SUFFIXES
    return callable(model) and not hasattr(model, "layers")


def load(path: Path) -> Stored:
    """Opens a `.tflite` or `.onnx` file in its own runtime."""
    opener = _open_litert if SUFFIXES[path.suffix.lower()] == "litert" else _open_onnx
    try:
        with without_notices():
            ask, shape, notes = opener(path)
    except InputError:
        raise
    except Exception as error:  # Each runtime has errors of its own, with no common base.
        cause = str(error).strip().partition("\n")[0][:300]
        raise InputError(f"{path} cannot be loaded: {cause}") from error
    sizes = [size if isinstance(size, int) and size > 0 else None for size in shape]
    ask = _in_batches_of(sizes[0], ask) if sizes[0] else ask
    model = Queried(ask, (None, *sizes[1:]), path.stem, returns_logits=bool(notes))
    if not notes:
        return Stored(model, models.image_shape_of(model))
    files.check_version(notes["format_version"], path)
    return Stored(model, models.image_shape_of(model), notes["classes"], pixels="0-1")


def from_extra(module: str, extra: str) -> Any:
    """Imports a module that one of the extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the `{extra}` extra: pip install 'tf-robust[{extra}]'"
        ) from error


def _open_litert(path: Path) -> tuple[Ask, list[Any], dict[str, Any]]:
    runtime = from_extra("ai_edge_litert.interpreter", "litert")
    interpreter = runtime.Interpreter(model_content=path.read_bytes(), num_threads=os.cpu_count())
    interpreter.allocate_tensors()
    entry = _only_input(interpreter.get_input_details(), path)
    outputs = interpreter.get_output_details()

    def ask(batch: np.ndarray) -> dict[str, np.ndarray]:
        if tuple(interpreter.get_input_details()[0]["shape"]) != batch.shape:
            interpreter.resize_tensor_input(entry["index"], batch.shape)
            interpreter.allocate_tensors()
        scale, zero = entry["quantization"]
        interpreter.set_tensor(entry["index"], _as(batch / (scale or 1) + zero, entry["dtype"]))
        interpreter.invoke()
        found = {}
        for output in outputs:
            (scale, zero), values = output["quantization"], interpreter.get_tensor(output["index"])
            found[output["name"]] = (values.astype(np.float32) - zero) * scale if scale else values
        return found

    notes: dict[str, Any] = {}
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            notes = json.loads(archive.read(NOTES)) if NOTES in archive.namelist() else {}
    return ask, entry["shape_signature"].tolist(), notes


def _open_onnx(path: Path) -> tuple[Ask, list[Any], dict[str, Any]]:
    runtime = from_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    # Its threads would otherwise spin, and starve TensorFlow's between two queries.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    entry, names = _only_input(session.get_inputs(), path), [x.name for x in session.get_outputs()]
    kind = entry.type.removeprefix("tensor(").removesuffix(")")
    dtype = np.dtype("float32" if kind == "float" else kind)

    def ask(batch: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(names, session.run(None, {entry.name: _as(batch, dtype)}), strict=True))

    notes = json.loads(session.get_modelmeta().custom_metadata_map.get(NOTES, "{}"))
    return ask, entry.shape, notes


def _only_input(inputs: Sequence[Any], path: Path) -> Any:
    if len(inputs) != 1:
        raise InputError(f"{path} has {len(inputs)} inputs, but a classifier takes only images.")
    return inputs[0]


def _as(values: np.ndarray, dtype: Any) -> np.ndarray:
    if np.issubdtype(dtype, np.integer):
        values = np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.ascontiguousarray(values, dtype)


def _in_batches_of(size: int, ask: Ask) -> Ask:
    """For a file that fixes its batch size, as most that are made for phones do."""

    def ask_each(batch: np.ndarray) -> Any:
        padded = np.resize(batch, (-(-len(batch) // size), size, *batch.shape[1:]))
        parts = [ask(part) for part in padded]
        return tf.nest.map_structure(lambda *rows: np.concatenate(rows)[: len(batch)], *parts)

    return ask_each
