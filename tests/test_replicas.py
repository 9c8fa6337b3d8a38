import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_robust import (
    MEADA,
    PGD,
    TRADES,
    Linf,
    Madry,
    RoCL,
    Standard,
    augment,
    evaluate,
    models,
    optimizers,
)
from tf_robust.rng import Rng
from tf_robust.trainers import Outcome

from . import helpers

IMAGES, LABELS = helpers.blobs(9)
NOISELESS = PGD(Linf(0.03), steps=2, noise=0)


class Mirror(augment.ImageAugmentation):
    """Two views that differ, with no noise that would depend on the replica."""

    def __init__(self):
        self.calls = {}

    def apply(self, images, rng):
        self.calls[rng] = not self.calls.get(rng)
        return images if self.calls[rng] else images[:, ::-1]


MAKERS = {
    "standard": Standard,
    "madry": lambda model, **options: Madry(model, NOISELESS, **options),
    "trades": lambda model, **options: TRADES(model, NOISELESS, attack_divergence=False, **options),
    "me_ada": lambda model, **options: MEADA(
        model, rounds_after=[1], steps=2, keep_floats=True, **options
    ),
    "rocl": lambda model, **options: RoCL(
        models.encoder_of(model), NOISELESS, augment=Mirror(), projector_sizes=(8, 4), **options
    ),
    "rocl_paper": lambda model, **options: RoCL(
        models.encoder_of(model),
        NOISELESS,
        augment=Mirror(),
        projector_sizes=(8, 4),
        formula="paper",
        **options,
    ),
}


def train(scope, make, data, **options):
    keras.utils.set_random_seed(0)
    with scope:
        model = helpers.convnet()
        model.layers[0].kernel_regularizer = keras.regularizers.L2(0.1)
        model.layers[0].kernel.regularizer = model.layers[0].kernel_regularizer
        trainer = make(model, precision="float32", synchronized=True, average_decay=0.5)
        trainer.compile(optimizers.SGD(0.1, weight_decay=0.1), **options)
    return model, trainer.fit(*data, batch_size=8, epochs=2, verbose=0).history


@pytest.mark.parametrize("name", MAKERS)
def test_two_replicas_match_one_device(name, two_replicas):
    data = (IMAGES[:8], LABELS[:8])
    one, history = train(contextlib.nullcontext(), MAKERS[name], data)
    two, other = train(two_replicas.scope(), MAKERS[name], data, jit_compile=name == "madry")
    helpers.assert_same_weights(one, two, atol=1e-5)
    assert other["loss"] == pytest.approx(history["loss"], rel=1e-5)


def test_a_last_batch_that_leaves_a_replica_empty_matches_one_device(two_replicas):
    data = (tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).batch(8),)
    one, history = train(contextlib.nullcontext(), MAKERS["madry"], data)
    two, other = train(two_replicas.scope(), MAKERS["madry"], data)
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
