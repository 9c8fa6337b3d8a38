"""Each export format's robust accuracy, size and latency, beside Keras's own exports.

    python benchmarks/exports.py MODEL TRAIN TEST EPSILON IMAGES [robustness] [latency]

Robust accuracy is in ℓ∞ under the fast suite, and is measured on each file. Latency is for one
image, in that format's own runtime.
"""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from timing import Work, rates

import tf_robust
from tf_robust.network import OpenedModel


def one_image(path: Path, image: np.ndarray) -> Work:
    if path.is_dir():
        served, tensor = tf.saved_model.load(path), tf.constant(image)
        return lambda: len(served.signatures["serve_float"](images=tensor)["logits"].numpy())
    if path.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        inputs = {session.get_inputs()[0].name: image}
        return lambda: len(session.run(None, inputs)[0])
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    index = interpreter.get_input_details()[0]["index"]
    return lambda: [interpreter.set_tensor(index, image), interpreter.invoke(), 1][-1]


def size(path: Path) -> float:
    return sum(part.stat().st_size for part in (path, *path.rglob("*")) if part.is_file()) / 1e6


def run(model: str, train: str, test: str, epsilon: str, count: str, *parts: str) -> None:
    folder, threat = Path(tempfile.mkdtemp()), tf_robust.threats.parse("linf", epsilon)
    files = {
        "SavedModel": tf_robust.export(model, folder / "served"),
        "LiteRT": tf_robust.export(model, folder / "float.tflite"),
        "LiteRT, int8": tf_robust.export(
            model, folder / "int8.tflite", quantize="int8", images=train
        ),
        "ONNX": tf_robust.export(model, folder / "float.onnx"),
    }
    for name, path in {"Keras": model, **files}.items() if "latency" not in parts else ():
        if name != "SavedModel":
            options = {"suite": "fast", "limit": int(count), "sources": [model] * (name != "Keras")}
            found = tf_robust.evaluate(path, test, threats=threat, **options)
            figures = f"{found.clean_accuracy:.1%} clean, {found.robust_accuracy:.1%} robust"
            print(f"{name:<16}{figures}, on {len(found.labels)} images", flush=True)
    if "robustness" in parts:
        return
    plain = keras.saving.load_model(OpenedModel.of(model).file)
    plain(image := np.random.default_rng(0).random((1, *plain.input_shape[1:]), np.float32))
    for kind, name in (("litert", "keras.tflite"), ("onnx", "keras.onnx")):
        plain.export(str(folder / name), format=kind, verbose=False)
        files[f"Keras's {kind}"] = folder / name
    if len(onnxruntime.InferenceSession(folder / "keras.onnx").get_inputs()) > 1:
        print(
            "Keras's onnx asks for a Normalization layer's constants as inputs, so it cannot run."
        )
        del files["Keras's onnx"]
    found = rates({name: one_image(path, image) for name, path in files.items()}, rounds=5)
    for name, path in files.items():
        print(f"{name:<16}{size(path):>7.2f} MB{1e3 / found[name]:>9.3f} ms", flush=True)


if __name__ == "__main__":
    run(*sys.argv[1:])
