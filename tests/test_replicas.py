import contextlib
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_robust import (
    PGD,
    Linf,
    Madry,
    Sampler,
    Standard,
    evaluate,
    models,
)
from tf_robust.ground.rng import Rng
from tf_robust.trainers import Outcome

from . import helpers
from .replicated import IMAGES, LABELS, MAKERS, ON_WORKERS, train


@pytest.mark.parametrize("name", MAKERS)
def test_two_replicas_match_one_device(name, two_replicas):
    one, history = train(contextlib.nullcontext(), name)
    two, other = train(two_replicas.scope(), name, jit_compile=name == "madry")
    helpers.assert_same_weights(one, two, atol=1e-5)
    assert other["loss"] == pytest.approx(history["loss"], rel=1e-5)


def test_two_workers_match_one_device(tmp_path):
    command = [sys.executable, "-m", "tests.worker"]
    workers = helpers.start_workers([[*command, tmp_path / str(n)] for n in (0, 1)], tmp_path)
    expected = {name: train(contextlib.nullcontext(), name) for name in ON_WORKERS}
    helpers.wait_for(workers, tmp_path)
    for name, (model, history) in expected.items():
        for index in (0, 1):
            with np.load(tmp_path / f"{index}_{name}.npz") as found:
                assert found["loss"] == pytest.approx(history["loss"], rel=1e-5), name
                for number, weight in enumerate(model.get_weights()):
                    np.testing.assert_allclose(
                        found[f"arr_{number}"], weight, 0, 1e-5, err_msg=name
                    )


def test_replicas_end_with_one_model_without_synchronised_batch_norm(two_replicas):
    model, _ = train(two_replicas.scope(), "madry", synchronized=False)
    for weight in model.weights:
        np.testing.assert_equal(*(copy.numpy() for copy in weight.value.values))


def test_sampling_is_the_same_on_two_replicas(two_replicas):
    samples = []
    for scope in (contextlib.nullcontext(), two_replicas.scope()):
        keras.utils.set_random_seed(0)
        with scope:
            sampler = Sampler(models.unet(helpers.SHAPE, 3, widths=(4,)), precision="float32")
            samples.append(sampler(LABELS).astype(int))
    np.testing.assert_allclose(*samples, atol=1)


def test_float16_is_set_aside_under_xla_replicas_and_synchronised_batch_norm(two_replicas):
    expected, _ = train(contextlib.nullcontext(), "madry")
    keras.config.set_dtype_policy("mixed_float16")
    try:
        mixed, _ = train(two_replicas.scope(), "madry", jit_compile=True)
    finally:
        keras.config.set_dtype_policy("float32")
    helpers.assert_same_weights(mixed, expected, atol=1e-5)


def test_a_last_batch_that_leaves_a_replica_empty_matches_one_device(two_replicas):
    data = (tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).batch(8),)
    one, history = train(contextlib.nullcontext(), "madry", data)
    two, other = train(two_replicas.scope(), "madry", data)
    helpers.assert_same_weights(one, two, atol=1e-5)
    assert other["robust_accuracy"] == pytest.approx(history["robust_accuracy"])


def test_validation_counts_nine_examples_in_batches_of_eight(two_replicas):
    with two_replicas.scope():
        model = helpers.convnet()
        trainer = Standard(model, precision="float32")
        trainer.compile()
    scores = trainer.evaluate(IMAGES, LABELS, batch_size=8, verbose=0)
    losses = keras.losses.sparse_categorical_crossentropy(
        LABELS, model(IMAGES / 255), from_logits=True
    )
    assert scores["loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_each_replica_draws_its_own_noise_repeatably(two_replicas):
    class Recording(Madry):
        def objective(self, batch, rng: Rng):
            dropped = self.network.training(batch.images, rng)
            tf.numpy_function(lambda *arrays: seen.append(arrays), [batch.adversarial, dropped], [])
            return Outcome(tf.reduce_sum(dropped, 1))

    runs = []
    for _ in range(2):
        seen = []
        keras.utils.set_random_seed(0)
        with two_replicas.scope():
            trainer = Recording(
                helpers.convnet(dropout=0.5, norm=False), PGD(Linf(0.1), 1, relative_step=0.01)
            )
            trainer.compile()
        trainer.fit(IMAGES[[0, 0]], LABELS[[0, 0]], batch_size=2, verbose=0)
        assert not any(np.array_equal(*pair) for pair in zip(*seen, strict=True))
        runs.append(sorted(float(arrays[0].sum()) for arrays in seen))
    assert runs[0] == runs[1]


def test_evaluation_is_the_same_on_two_replicas(two_replicas):
    model, images, labels = helpers.linear_problem(count=15)
    distances = helpers.exact_distances(model, images, labels, "linf")
    radius = helpers.splitting_radius(distances)
    with two_replicas.scope():
        results = evaluate(helpers.linear(), images, labels, Linf(radius), suite="fast")
    np.testing.assert_equal(results.threats[0].robust, distances > radius)
