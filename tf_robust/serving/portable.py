"""Writes a classifier as one LiteRT or ONNX file, from [0, 1] float images to logits."""

import contextlib
import json
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tf_robust.ground import files
from tf_robust.ground.errors import InputError
from tf_robust.ground.quiet import without_notices
from tf_robust.network import LogitsFn, queried

_ONNX_OPSET = 17


def write_litert(
    logits_fn: LogitsFn,
    shape: tuple[int, ...],
    classes: Sequence[str] | None,
    path: Path,
    calibration: np.ndarray | None,
) -> None:
    """With `calibration` images, weights and activations are int8. The ends stay float32."""
    with tempfile.TemporaryDirectory() as scratch, _quietly():
        # Going through a SavedModel gives the file a signature, with its input and output named.
        named = _frozen(logits_fn, shape)
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(tf.Module(), scratch, named.get_concrete_function(), options)
        converter = tf.lite.TFLiteConverter.from_saved_model(scratch)
        if calibration is not None:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = lambda: _spanning_all_levels(calibration)
        try:
            path.write_bytes(converter.convert())
        except OSError:
            raise
        except Exception as error:  # The converter's own error class is not public.
            lacking = sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error))))
            raise _lacks("LiteRT", lacking, error) from error
    # LiteRT's convention for files that go with a model is a zip archive at its end.
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(queried.NOTES, _notes(classes))
        if classes:
            archive.writestr("labels.txt", "".join(f"{name}\n" for name in classes))


def write_onnx(
    logits_fn: LogitsFn, shape: tuple[int, ...], classes: Sequence[str] | None, path: Path
) -> None:
    onnx, convert = (queried.from_extra(name, "onnx") for name in ("onnx", "tf2onnx.convert"))
    with _quietly():
        function = _frozen(logits_fn, shape)
        try:
            model, _ = convert.from_function(
                function,
                function.input_signature,
                opset=_ONNX_OPSET,
                custom_op_handlers={"Erfc": (_as_one_less_erf, [])},
            )
        except (ValueError, TypeError, KeyError) as error:
            raise _lacks("ONNX", [], error) from error
    # The converter leaves an op that it does not know in the graph, under TensorFlow's name.
    if lacking := {node.op_type for node in model.graph.node if not onnx.defs.has(node.op_type)}:
        raise _lacks("ONNX", sorted(lacking), None)
    model.metadata_props.add(key=queried.NOTES, value=_notes(classes))
    path.write_bytes(model.SerializeToString())


def _as_one_less_erf(graph: Any, node: Any, *_: Any) -> None:
    """Rewrites the Erfc with which TensorFlow computes GELU, and which ONNX lacks."""
    erf = graph.insert_new_node_on_input(node, "Erf", node.input[0])
    one = graph.make_const(f"{node.name}/one", np.ones((), np.float32))
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with without_notices(), warnings.catch_warnings(action="ignore"):
        yield


def _frozen(logits_fn: LogitsFn, shape: tuple[int, ...]) -> Any:
    """Freezing drops random state, and keeps tensors that a layer holds from becoming inputs."""
    frozen = convert_variables_to_constants_v2(_traced(logits_fn, shape).get_concrete_function())
    return _traced(lambda images: frozen(images)[0], shape)


def _traced(logits_fn: LogitsFn, shape: tuple[int, ...]) -> Any:
    signature = [tf.TensorSpec((None, *shape), tf.float32, "images")]
    return tf.function(lambda images: {"logits": logits_fn(images)}, signature, autograph=False)


def _spanning_all_levels(images: np.ndarray) -> Iterator[list[np.ndarray]]:
    """The images one by one. With both 0 and 1 among them, 8-bit pixels quantise exactly."""
    extremes = images[:1].copy()
    extremes.flat[:2] = 0, 1
    yield from ([image[None]] for image in (*extremes, *images))


def _notes(classes: Sequence[str] | None) -> str:
    return json.dumps({"format_version": files.FORMAT_VERSION, "classes": classes})


def _lacks(kind: str, operations: list[str], error: Exception | None) -> InputError:
    cause = f"it lacks {', '.join(operations)}" if operations else str(error).partition("\n")[0]
    return InputError(
        f"{kind} cannot hold this model: {cause[:300]}. Replace the layer that needs that, or "
        "export a SavedModel."
    )
