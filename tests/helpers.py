"""Small models and data, and float64 answers to compare with."""

import json
import os
import socket
import subprocess
from pathlib import Path

import keras
import numpy as np
import scipy.optimize
import tensorflow as tf
from keras import layers
from PIL import Image

SHAPE = (8, 8, 3)
SMALL = [
    "--gin_file=madry",
    "--model=small_cnn",
    "--epochs=2",
    "--batch_size=16",
    "--gin_param=PGD.steps=1",
    "--suite=pgd",
]
QUICK = {
    "recipe": "madry",
    "model": "small_cnn",
    "epochs": 2,
    "batch_size": 16,
    "bindings": {"PGD.steps": 1},
    "suite": "pgd",
}
"""The same as keywords."""


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def blobs(count=48, classes=3, shape=SHAPE, seed=0):
    """Noisy copies of one pattern a class, which a small network separates in a few steps."""
    patterns = np.random.default_rng(1).integers(40, 216, (classes, *shape))
    labels = np.arange(count) % classes
    noise = np.random.default_rng(seed).integers(-40, 40, (count, *shape))
    return (patterns[labels] + noise).astype(np.uint8), labels


def convnet(classes=3, *, head=None, dropout=0.0, norm=True, shape=SHAPE):
    return keras.Sequential(
        [
            keras.Input(shape),
            layers.Conv2D(4, 3, 2, "same"),
            *([layers.BatchNormalization(momentum=0.5)] if norm else []),
            layers.ReLU(),
            layers.Conv2D(6, 3, activation="silu"),
            layers.Flatten(),
            layers.Dropout(dropout),
            layers.Dense(classes, head),
        ]
    )


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = layers.Conv2D(3, 3, padding="same"), layers.BatchNormalization()
        self.dense = layers.Dense(3)

    def call(self, images, training=False):
        features = tf.nn.relu(self.norm(self.conv(images), training=training) + images)
        return self.dense(tf.reduce_mean(features, [1, 2]))


def linear(classes=5, shape=(4, 4, 3), scale=1.0, head=None):
    kernel = np.random.default_rng(0).normal(size=(np.prod(shape), classes)) * scale
    model = keras.Sequential([keras.Input(shape), layers.Flatten(), layers.Dense(classes, head)])
    model.set_weights([kernel, -kernel.sum(0) / 2])
    return model


def linear_problem(classes=5, count=24, **options):
    """A linear model, and images that it classifies correctly, many at the edges of the box."""
    model = linear(classes, **options)
    images = np.random.default_rng(1).uniform(-0.2, 1.2, (count, *model.input_shape[1:]))
    images = images.clip(0, 1).astype(np.float32)
    kernel, bias = _two_or_more(model)
    return model, images, (images.reshape(count, -1) @ kernel + bias).argmax(1)


def exact_distances(model, images, labels, norm):
    """Each image's distance, within the box, to the boundary of a linear model."""
    kernel, bias = _two_or_more(model)

    def to_class(pixels, label, other):
        normal = kernel[:, other] - kernel[:, label]
        gap = -(pixels @ normal + bias[other] - bias[label])
        room, weights = np.where(normal > 0, 1 - pixels, pixels), np.abs(normal)
        if weights @ room < gap:
            return np.inf
        if norm == "l1":
            bounds = [(0, limit) for limit in room]
            return scipy.optimize.linprog(np.ones(len(room)), [-weights], [-gap], bounds=bounds).fun
        slopes = weights if norm == "l2" else np.ones(len(room))
        level = scipy.optimize.brentq(
            lambda t: weights @ np.minimum(t * slopes, room) - gap, 0, 1e9
        )
        return np.linalg.norm(np.minimum(level * slopes, room), 2 if norm == "l2" else np.inf)

    flat = images.reshape(len(images), -1).astype(np.float64)
    return np.array(
        [
            min(to_class(pixels, label, other) for other in range(len(bias)) if other != label)
            for pixels, label in zip(flat, labels, strict=True)
        ]
    )


def splitting_radius(distances):
    """A radius in the widest gap among the middle half of `distances`."""
    middle = np.sort(distances)[len(distances) // 4 : 3 * len(distances) // 4]
    index = np.argmax(middle[1:] / middle[:-1])
    return float(middle[index] + middle[index + 1]) / 2


def softmax(logits):
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def write_folders(folder, images, labels, names):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / names[label] / f"{index}.png")
    return folder


def start(command, log, **environment):
    """A process on the CPU that imports this checkout."""
    environment |= {"PYTHONPATH": str(Path(__file__).parents[1]), "CUDA_VISIBLE_DEVICES": ""}
    with log.open("w") as file:
        return subprocess.Popen(command, env=os.environ | environment, stdout=file, stderr=file)


def start_workers(commands, folder):
    """A cluster over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]}
    configs = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": n}}) for n in (0, 1)
    ]
    return [
        start(commands[n], folder / f"{n}.log", TF_CONFIG=configs[n], no_grpc_proxy="127.0.0.1")
        for n in (0, 1)
    ]


def wait_for(workers, folder):
    try:
        for index, worker in enumerate(workers):
            assert worker.wait(400) == 0, (folder / f"{index}.log").read_text()[-3000:]
    finally:
        for worker in workers:
            worker.kill()


def assert_same_weights(model, other, atol=0.0):
    for ours, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol)


def _two_or_more(model):
    kernel, bias = (weight.astype(np.float64) for weight in model.get_weights())
    return (
        (np.pad(kernel, [(0, 0), (1, 0)]), np.pad(bias, (1, 0)))
        if len(bias) == 1
        else (kernel, bias)
    )
