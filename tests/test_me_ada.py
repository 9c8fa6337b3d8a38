import collections
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_robust import MEADA, InputError, Standard, augment, losses, models, optimizers
from tf_robust.data import Pool
from tf_robust.ground import files
from tf_robust.trainers import PAR

from . import helpers

IMAGES, LABELS = helpers.blobs(12)


def fit(trainer, epochs=3, data=(IMAGES, LABELS)):
    trainer.compile("adam")
    trainer.fit(*data, batch_size=6, epochs=epochs, verbose=0)
    return trainer


def test_the_ascent_matches_float64_whatever_the_batch():
    model = keras.Sequential(
        [
            keras.Input((2, 2, 1)),
            keras.layers.Flatten(),
            keras.layers.Dense(5, "tanh"),
            keras.layers.Dense(3),
        ]
    )
    first, _, second, _ = (weight.astype(float) for weight in model.get_weights())
    images, labels = helpers.blobs(6, shape=(2, 2, 1))
    trainer = MEADA(
        model, steps=3, step_size=0.1, entropy_weight=2, distance_weight=4, precision="float32"
    )
    trainer.build((None, 2, 2, 1))

    def gain(points, origin, label):
        features = np.tanh(points @ first)
        p = helpers.softmax(features @ second)
        return (
            -np.log(p[label])
            - 2 * p @ np.log(p)
            - 4 * np.mean((features - np.tanh(origin @ first)) ** 2)
        )

    expected = []
    for origin, label in zip(images.reshape(6, 4) / 255, labels, strict=True):
        point = origin
        for _ in range(3):
            point = (
                point
                + 0.1
                * np.array(
                    [
                        gain(point + d, origin, label) - gain(point - d, origin, label)
                        for d in 1e-6 * np.eye(4)
                    ]
                )
                / 2e-6
            )
        expected.append(point.clip(0, 1))
    for count in (1, 6):
        (harder,) = trainer.ascent.over(Pool.of(images[:count], labels[:count]), (0, 1))
        np.testing.assert_allclose(harder.reshape(count, 4), expected[:count], atol=1e-5)


def test_the_pool_doubles_is_trained_on_and_spills_without_changing_the_result():
    trainers = []
    for budget in (1 << 30, IMAGES.nbytes):
        keras.utils.set_random_seed(0)
        trainers.append(fit(MEADA(helpers.convnet(), steps=2, memory_budget=budget)))
    kept, spilt = trainers
    np.testing.assert_equal(kept.pool.labels, np.tile(LABELS, 4))
    np.testing.assert_equal(kept.pool.images[np.arange(12)], IMAGES)
    assert [path.name for path in files.cache_folder().rglob("*.npy")] == ["round_2.npy"]
    helpers.assert_same_weights(kept.model, spilt.model)
    keras.utils.set_random_seed(0)
    plain = fit(Standard(helpers.convnet()))
    assert not np.allclose(plain.get_weights()[0], kept.get_weights()[0])


def test_what_cannot_work_is_refused_before_training(monkeypatch):
    pooled = keras.Sequential(
        [
            keras.Input(helpers.SHAPE),
            keras.layers.Conv2D(3, 1),
            keras.layers.GlobalAveragePooling2D(name="pool"),
        ]
    )
    with pytest.raises(InputError, match="feature_layer"):
        fit(MEADA(pooled))
    assert (
        len(
            fit(
                MEADA(pooled, feature_layer="pool", steps=1),
                data=(tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)),),
            ).pool
        )
        == 48
    )
    with pytest.raises(InputError, match="more than 2 epochs"):
        fit(MEADA(helpers.convnet()), epochs=2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(10))
    trainer = MEADA(helpers.convnet(), memory_budget=0)
    with pytest.raises(InputError, match="pool needs"):
        fit(trainer)
    assert trainer.step == 0


def test_bayesian_layers_sample_carry_their_divergence_and_reload(tmp_path):
    plain = helpers.linear(3, helpers.SHAPE, scale=0.1)
    model, images = models.bayesian(plain, examples=50, prior=2.0), IMAGES / 255
    np.testing.assert_allclose(model(images), plain(images), atol=1e-6)
    assert not np.array_equal(model(images, training=True), model(images, training=True))
    mean, deviation = plain.get_weights()[0].astype(float), np.log1p(np.exp(-6))
    divergence = np.log(2 / deviation) + (deviation**2 + mean**2) / 8 - 0.5
    assert float(sum(model.losses)) == pytest.approx(divergence.sum() / 50, rel=1e-4)
    fit(MEADA(model, steps=1, draws=2))
    model.save(tmp_path / "m.keras")
    helpers.assert_same_weights(keras.saving.load_model(tmp_path / "m.keras"), model)


def test_jensen_shannon_matches_float64():
    logits = np.random.default_rng(0).normal(size=(3, 4, 5)) * 5
    p = helpers.softmax(logits)
    expected = (p * np.log(p / p.mean(0))).sum(-1).mean(0)
    np.testing.assert_allclose(
        losses.jensen_shannon(list(logits.astype(np.float32))), expected, rtol=1e-4
    )
    assert len(fit(MEADA(helpers.convnet(), steps=1, consistency=augment.AugMix())).pool) == 48


def test_par_reverses_the_side_classifiers_gradient():
    def side_loss_after_a_step(weight):
        keras.utils.set_random_seed(0)
        trainer = PAR(helpers.convnet(norm=False), weight=weight, precision="float32")
        trainer.compile(optimizers.SGD(0.01))
        trainer.build((None, *helpers.SHAPE))
        side = trainer.patch_classifier.get_weights()
        trainer.fit(IMAGES, LABELS, verbose=0)
        early = keras.Sequential(trainer.model.layers[:2])(IMAGES / 255).numpy()
        return -np.log(
            helpers.softmax(early @ side[0] + side[1])[np.arange(12), ..., LABELS]
        ).mean()

    assert side_loss_after_a_step(5.0) > side_loss_after_a_step(0.0)
