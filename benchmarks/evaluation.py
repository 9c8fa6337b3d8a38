"""The standard and fast suites beside pyautoattack, on the same model and images.

    python benchmarks/evaluation.py MODEL.keras TEST.npz NORM EPSILON IMAGES [MODEL.keras ...]

Our times include tracing and compiling. Both libraries use a GPU if there is one.
"""

import sys
import time
from pathlib import Path

import keras
import tensorflow as tf
import torch
from pyautoattack import AutoAttack
from torch_port import Ported, to_torch

import tf_robust


def run(path: str, data: str, norm: str, epsilon: str, count: str) -> None:
    model, threat = keras.saving.load_model(path), tf_robust.threats.parse(norm, epsilon)
    pool = tf_robust.load(data).for_testing().first(int(count))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    module = Ported(model).eval().requires_grad_(False).to(device)
    images = to_torch(pool.images[next(pool.chunks(len(pool)))])
    labels = torch.from_numpy(pool.labels).long()

    start = time.perf_counter()
    attack = AutoAttack(module, norm=norm.capitalize(), eps=threat.epsilon, seed=0, device=device)
    _, predictions = attack.run_standard_evaluation(images, labels)
    reference = time.perf_counter() - start
    line = [
        f"{Path(path).stem} {threat}, {len(pool)} images",
        f"pyautoattack {int((predictions.cpu() == labels).sum())} in {reference:.1f} s",
    ]
    for suite in ("standard", "fast"):
        start = time.perf_counter()
        (result,) = tf_robust.evaluate(model, pool, threats=threat, suite=suite).threats
        seconds = time.perf_counter() - start
        line.append(f"{suite} {result.robust.sum()} in {seconds:.1f} s, {reference / seconds:.1f}×")
    print(*line, sep=" | ", flush=True)


if __name__ == "__main__":
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)
    for first in range(1, len(sys.argv), 5):
        run(*sys.argv[first : first + 5])
