"""The fast suite beside the standard one, on twelve small models that this script trains.

    python benchmarks/fast_suite.py FOLDER --digits TRAIN.npz TEST.npz \
        --cifar TRAIN.npz TEST.npz --photos CLASS_FOLDERS

FOLDER keeps the models, and each suite's verdict on each image, so the same command resumes. Delete
its `*.fast.npz` files to measure `fast` again. Times are CPU seconds, and include compiling.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

import tf_robust
from tf_robust import L1, L2, Linf, models, optimizers
from tf_robust.data import Pool
from tf_robust.threats import Threat

Builder = Callable[[tuple[int, ...], int], keras.Model]

TEST_IMAGES = 400
BATCH = 64


def mlp(shape: tuple[int, ...], classes: int, activation: str = "relu") -> keras.Model:
    hidden = [layers.Dense(width, activation) for width in (200, 100, 100)]
    return keras.Sequential([keras.Input(shape), layers.Flatten(), *hidden, layers.Dense(classes)])


def pooling_cnn(shape: tuple[int, ...], classes: int) -> keras.Model:
    stack = [keras.Input(shape), layers.Conv2D(8, 5, activation="relu"), layers.MaxPooling2D()]
    stack += [layers.Conv2D(16, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]
    return keras.Sequential([*stack, layers.Dense(64, "relu"), layers.Dense(classes)])


class Case(NamedTuple):
    """A model that is trained by `recipe` for so many `steps`, and attacked at `threat`."""

    data: str
    network: str
    recipe: str
    threat: Threat
    steps: int


NETWORKS: dict[str, Builder] = {
    "cnn": models.small_cnn,
    "silu_cnn": functools.partial(models.small_cnn, activation="silu"),
    "pooling_cnn": pooling_cnn,
    "mlp": mlp,
    "silu_mlp": functools.partial(mlp, activation="silu"),
    "resnet": functools.partial(models.small_resnet, width=16),
}
CASES = [
    Case("digits", "cnn", "madry", Linf(0.3), 1200),
    Case("digits", "pooling_cnn", "trades", Linf(0.2), 500),
    Case("digits", "mlp", "madry", L2(1.5), 1200),
    Case("digits", "silu_cnn", "nfgsm", Linf(0.25), 1500),
    Case("digits", "cnn", "madry", L1(8), 500),
    Case("cifar", "resnet", "nfgsm", Linf(8 / 255), 500),
    Case("cifar", "silu_cnn", "trades", L2(0.5), 400),
    Case("cifar", "pooling_cnn", "plain", Linf(1 / 255), 1500),
    Case("cifar", "silu_mlp", "plain", L1(6), 1500),
    Case("photos", "cnn", "madry", Linf(4 / 255), 400),
    Case("photos", "resnet", "plain", L2(0.25), 400),
    Case("photos", "pooling_cnn", "nfgsm", Linf(8 / 255), 500),
]


def train(case: Case, pool: Pool, seed: int) -> keras.Model:
    keras.utils.set_random_seed(seed)
    model = NETWORKS[case.network](pool.image_shape, pool.class_count)
    if case.recipe == "plain":
        trainer = tf_robust.Standard(model, seed=seed)
    else:
        kind = tf_robust.TRADES if case.recipe == "trades" else tf_robust.Madry
        attack = (
            tf_robust.NFGSM if case.recipe == "nfgsm" else functools.partial(tf_robust.PGD, steps=5)
        )
        trainer = kind(model, attack(case.threat), ramp=tf_robust.Ramp(share=0.3), seed=seed)
    rate = keras.optimizers.schedules.PolynomialDecay(0.04, case.steps, 1e-4)
    trainer.compile(optimizers.Muon(rate))
    pool = pool.first(case.steps * BATCH)
    epochs = max(case.steps * BATCH // len(pool), 1)
    trainer.fit(pool.pixels(), pool.labels, batch_size=BATCH, epochs=epochs, verbose=0)
    return model


def verdicts(model: Path, pool: Pool, threat: Threat, suite: str) -> tuple[np.ndarray, float]:
    """Which images survive `suite`, and the CPU seconds that it took."""
    path = model.with_suffix(f".{suite}.npz")
    if not path.exists():
        loaded, start = keras.saving.load_model(model), time.process_time()
        results = tf_robust.evaluate(loaded, pool, threats=threat, suite=suite, pixels="0-1")
        seconds = time.process_time() - start
        np.savez(path, broken_by=results.threats[0].broken_by, seconds=seconds)
    with np.load(path) as stored:
        return stored["broken_by"] == "", float(stored["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--digits", nargs=2, required=True)
    parser.add_argument("--cifar", nargs=2, required=True)
    parser.add_argument("--photos", required=True)
    parser.add_argument("--suites", nargs="+", default=["standard", "fast"])
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    flags.folder.mkdir(parents=True, exist_ok=True)

    photos = tf_robust.load(flags.photos, (32, 32, 3)).for_testing()
    order = np.random.default_rng(0).permutation(len(photos))
    data = {"photos": [photos.select(order[TEST_IMAGES:]), photos.select(order[:TEST_IMAGES])]}
    for name in ("digits", "cifar"):
        data[name] = [tf_robust.load(path).for_testing() for path in getattr(flags, name)]

    totals = np.zeros((len(flags.suites), 2))
    for number, case in enumerate(CASES):
        training, test = data[case.data]
        seed = flags.seed * len(CASES) + number
        path = flags.folder / f"{seed}_{case.data}_{case.network}_{case.recipe}.keras"
        if not path.exists():
            train(case, training, seed).save(path)
        found = [verdicts(path, test.first(TEST_IMAGES), case.threat, s) for s in flags.suites]
        totals += [(robust.sum(), seconds) for robust, seconds in found]
        cells = [f"{robust.sum()} in {seconds:.1f} s" for robust, seconds in found]
        print("", *case[:4], *cells, "", sep=" | ", flush=True)
    for suite, (survivors, seconds) in zip(flags.suites, totals, strict=True):
        print(f"{suite}: {survivors:.0f} of {len(CASES) * TEST_IMAGES} survive, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
