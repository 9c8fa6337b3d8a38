"""The speedrun recipe beside PGD-10 with SGD in PyTorch, on one small network and CIFAR-10.

    python benchmarks/time_to_accuracy.py TRAIN TEST [PEER_SECONDS] [EPOCHS...]

The peer trains for the seconds given, and ours for each number of epochs. Our time is the whole of
training, with tracing, validation and checkpoints. Both meet the same attacks on the test images.
"""

import sys
import tempfile
import time

import keras
import numpy as np
import torch
from torch_port import Ported, to_torch
from torch_training import DEVICE, flipped_and_shifted, madry_loss, make_step

import tf_robust
from tf_robust import models
from tf_robust.data import Pool
from tf_robust.recipes import jobs, keywords


def train_peer(
    pool: Pool,
    progress,
    rate: float = 0.25,
    batch_size: int = 64,
    peak: float = 0.2,
    decay: float = 5e-4,
) -> keras.Model:
    """Trains until `progress(step)` reaches 1. The defaults won a search on validation images."""
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    model = models.small_resnet(pool.image_shape, pool.class_count)
    module = Ported(model).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(module.parameters(), rate, 0.9, weight_decay=decay, nesterov=True)
    update = make_step(module, madry_loss, optimizer)
    images = to_torch(pool.images[np.arange(len(pool))]).to(DEVICE)
    labels, step = torch.from_numpy(pool.labels).long().to(DEVICE), 0
    while True:
        for rows in torch.randperm(len(pool)).split(batch_size)[:-1]:
            if (done := progress(step := step + 1)) >= 1:
                module.copy_back()
                return model
            optimizer.param_groups[0]["lr"] = rate * np.interp(done, [0, peak, 1], [0, 1, 0])
            update(flipped_and_shifted(images[rows]), labels[rows])


def train_ours(data: str, test: str, epochs: str) -> tuple[keras.Model, float]:
    with tempfile.TemporaryDirectory() as workdir:
        flags = {"gin_file": "speedrun/cifar10_cpu", "data": data, "test_data": test}
        flags |= {"epochs": epochs, "workdir": workdir}
        built, _ = jobs.plan_training(keywords.checked("train", flags, keywords.TRAIN))
        start = time.perf_counter()
        built.stages[0].run()
    return built.classifier, time.perf_counter() - start


def report(name: str, model: keras.Model, seconds: float, test: str) -> None:
    threat = tf_robust.Linf(8 / 255)
    results = tf_robust.evaluate(model, test, threats=threat, suite="fast")
    scores = f"{results.clean_accuracy:.1%} clean, {results.robust_accuracy:.1%} robust"
    print(f"{name:<28}{seconds:>6.0f} s   {scores}", flush=True)


def run(data: str, test: str, seconds: str = "600", *lengths: str) -> None:
    pool = tf_robust.load(data).completed(need_test=False).train
    start = time.perf_counter()
    peer = train_peer(pool, lambda _: (time.perf_counter() - start) / float(seconds))
    report("PyTorch, PGD-10 with SGD", peer, time.perf_counter() - start, test)
    for epochs in lengths or ("3", "4", "6", "8"):
        report(f"tf_robust, {epochs} epochs", *train_ours(data, test, epochs), test)


if __name__ == "__main__":
    run(*sys.argv[1:])
