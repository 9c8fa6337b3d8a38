import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_robust import (
    FGSM,
    PGD,
    TRADES,
    InputError,
    Linf,
    Madry,
    Ramp,
    Standard,
    augment,
    evaluate,
    export,
    mix,
    optimizers,
    schedules,
)
from tf_robust.ground.batch import Batch
from tf_robust.ground.rng import Rng
from tf_robust.trainers import KeepBest

from . import helpers

IMAGES, LABELS = helpers.blobs()
ATTACK = PGD(Linf(0.05), steps=3)


def fit(trainer, optimizer="adam", data=(IMAGES, LABELS), **options):
    trainer.compile(optimizer)
    return trainer.fit(*data, **{"batch_size": 16, "verbose": 0, **options}).history


@pytest.mark.parametrize(
    "make", [Standard, lambda m: Madry(m, ATTACK, ramp=Ramp(steps=1)), lambda m: TRADES(m, ATTACK)]
)
def test_trainers_learn_in_place(make):
    model = helpers.convnet(head="softmax", dropout=0.1)
    history = fit(make(model), keras.optimizers.Adam(0.03), epochs=12, validation_split=0.25)
    assert history["val_accuracy"][-1] == 1
    assert (np.argmax(model(IMAGES / 255), 1) == LABELS).all()


@pytest.mark.parametrize("objective", ["madry", "trades"])
def test_a_step_matches_float64(objective):
    model, images, labels = helpers.linear_problem(classes=2, count=8)
    kernel, bias = (weight.astype(float) for weight in model.get_weights())
    x, targets = images.reshape(8, -1).astype(float), np.eye(2)[labels] * 0.8 + 0.1
    attacked = (x + 0.1 * np.sign(kernel[:, 1 - labels] - kernel[:, labels]).T).clip(0, 1)
    p, q = helpers.softmax(x @ kernel + bias), helpers.softmax(attacked @ kernel + bias)
    options = {"label_smoothing": 0.2, "precision": "float32"}
    if objective == "madry":
        trainer = Madry(model, FGSM(Linf(0.1)), **options)
        loss, gradient = -(targets * np.log(q)).sum(1), attacked.T @ (q - targets)
    else:
        trainer = TRADES(model, FGSM(Linf(0.1)), weight=6, attack_divergence=False, **options)
        divergence = (p * np.log(p / q)).sum(1)
        loss = -(targets * np.log(p)).sum(1) + 6 * divergence
        through_p = p * (np.log(p / q) - divergence[:, None])
        gradient = x.T @ (p - targets + 6 * through_p) + 6 * attacked.T @ (q - p)
    history = fit(trainer, optimizers.SGD(1.0), (images, labels))
    assert history["loss"][0] == pytest.approx(loss.mean(), rel=1e-4)
    np.testing.assert_allclose(model.get_weights()[0], kernel - gradient / 8, atol=1e-4)


def test_trades_leaves_the_clean_image_even_without_a_random_start():
    trainer = TRADES(helpers.convnet(), FGSM(Linf(0.1)), precision="float32")
    trainer.build((None, *helpers.SHAPE))
    images = tf.fill([2, *helpers.SHAPE], 0.5)
    moves = trainer.perturb(Batch(images, labels=[0, 1]), Rng(0)).adversarial - images
    assert np.median(np.abs(moves)) > 0.09


@pytest.mark.parametrize("nesterov", [False, True])
def test_sgd_follows_the_papers_rule_across_a_drop(nesterov):
    weight = keras.Variable([1.0])
    rate = schedules.LearningRate(0.1, schedules.step_decay([0.5]), 4)
    optimizer = optimizers.SGD(rate, 0.9, nesterov, weight_decay=0.1)
    expected, velocity = 1.0, 0.0
    for step_rate in (0.1, 0.1, 0.01):
        optimizer.apply([tf.constant([2.0])], [weight])
        gradient = 2 + 0.1 * expected
        velocity = 0.9 * velocity + gradient
        expected -= step_rate * (gradient + 0.9 * velocity if nesterov else velocity)
    assert weight.numpy() == pytest.approx([expected])


def test_lars_scales_by_the_trust_ratio():
    weight, zero = keras.Variable([3.0, 4.0]), keras.Variable([0.0])
    optimizers.LARS(1.0, weight_decay=0.2, trust=0.1).apply(
        [tf.constant([0.0, 1.0]), tf.ones(1)], [weight, zero]
    )
    np.testing.assert_allclose(
        weight.numpy(), np.array([3, 4]) - np.array([0.6, 1.8]) * 0.1 * 5 / 2, rtol=1e-6
    )
    assert zero.numpy() == [-1]


def test_muon_evens_out_the_singular_values():
    kernel = keras.Variable(np.full((1, 1, 2, 2), 0.5, np.float32))
    optimizers.Muon(0.1).apply([tf.reshape(tf.linalg.diag([10.0, 1.0]), kernel.shape)], [kernel])
    step = np.diag(0.5 - kernel.numpy()[0, 0]) / (0.1 / np.sqrt(2))
    assert ((step > 0.6) & (step < 1.25)).all()


def test_schedules():
    at = [tf.constant(progress) for progress in (0.0, 0.1, 0.2, 0.6, 1.0)]
    assert [float(schedules.triangle(0.2)(p)) for p in at] == pytest.approx([0, 0.5, 1, 0.5, 0])
    assert [float(schedules.cosine(0.2, 0.5, 0.2)(p)) for p in at] == pytest.approx(
        [0.5, 0.75, 1, 0.6, 0.2]
    )
    ramp = [Ramp(0.2, 0.5, steps=1).at(p, 7) for p in at]
    assert [(float(r["scale"]), int(r["steps"])) for r in ramp[:3]] == [(0.5, 1), (0.75, 1), (1, 7)]


def test_the_average_covers_batch_norm_and_is_what_validation_saw():
    model, seen = helpers.convnet(), []
    trainer = Standard(model, average_decay=0.999, precision="float32")
    record = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(model.get_weights())
    )
    history = fit(
        trainer,
        keras.optimizers.Adam(0.05),
        epochs=2,
        steps_per_epoch=5,
        callbacks=[record],
        validation_data=(IMAGES, LABELS),
    )
    for index, weight in enumerate(model.get_weights()):
        expected = np.average([step[index] for step in seen], 0, 0.999 ** np.arange(10)[::-1])
        np.testing.assert_allclose(weight, expected, atol=1e-5)
    loss = keras.losses.sparse_categorical_crossentropy(
        LABELS, model(IMAGES / 255), from_logits=True
    )
    assert history["val_loss"][-1] == pytest.approx(np.mean(loss), rel=1e-3)


def test_a_model_that_rescales_is_trained_evaluated_and_served_on_its_own_pixels(tmp_path):
    plain, inner = helpers.convnet(), helpers.convnet()
    inner.set_weights(plain.get_weights())
    rescaling = keras.Sequential(
        [keras.Input(helpers.SHAPE), keras.layers.Rescaling(1 / 255), inner]
    )
    for model in (plain, rescaling):
        fit(trainer := Madry(model, ATTACK, precision="float32"), "sgd")
    helpers.assert_same_weights(plain, rescaling, atol=1e-4)
    expected = rescaling(IMAGES.astype("float32"))
    served = tf.saved_model.load(export(rescaling, tmp_path)).signatures["serving_default"]
    np.testing.assert_allclose(served(images=IMAGES)["logits"], expected, atol=1e-4)
    np.testing.assert_allclose(trainer.predict(IMAGES, verbose=0), expected, atol=1e-4)
    np.testing.assert_equal(evaluate(rescaling, IMAGES, LABELS).predictions, np.argmax(expected, 1))


def test_the_best_epoch_is_kept():
    model, ends, scores = helpers.convnet(), [], iter([0.2, 0.6, 0.4])

    def score(epoch, logs):
        logs["score"] = next(scores)
        ends.append(model.get_weights())

    class Score(keras.callbacks.Callback):
        on_epoch_end = staticmethod(score)

    fit(Standard(model), epochs=3, callbacks=[Score(), KeepBest("score")])
    np.testing.assert_equal(model.get_weights(), ends[1])


def test_a_diverging_run_is_stopped_and_its_weights_put_back():
    model = helpers.convnet(norm=False)
    before = model.get_weights()
    with pytest.raises(InputError, match="NaN or infinite in epoch 1"):
        fit(Standard(model), optimizers.SGD(1e30))
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((IMAGES.astype("float32"), LABELS), "Divide them by 255"),
        ((IMAGES / 128 - 1, LABELS), "normalisation"),
        ((IMAGES, LABELS + 1), "label 3 .* only 3 classes"),
        ((IMAGES[:0], LABELS[:0]), "no images"),
        ((IMAGES,), "needs labels"),
        ((tf.data.Dataset.from_tensor_slices((IMAGES.astype("float32"), LABELS)),), "255"),
    ],
)
def test_bad_data_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        fit(Standard(helpers.convnet()), data=data)


def test_a_bad_label_deep_in_a_dataset_is_caught():
    dataset = tf.data.Dataset.from_tensor_slices((IMAGES, [*LABELS[:-1], 9])).batch(16)
    with pytest.raises(tf.errors.InvalidArgumentError, match="between 0 and 2"):
        fit(Standard(helpers.convnet()), data=(dataset,))


def test_arrays_and_datasets_train_alike():
    dataset = tf.data.Dataset.from_tensor_slices(
        {"image": IMAGES / 255, "label": np.eye(3)[LABELS]}
    )
    first, second = helpers.convnet(), helpers.convnet()
    second.set_weights(first.get_weights())
    for model, data in ((first, (IMAGES, LABELS)), (second, (dataset,))):
        fit(Standard(model, precision="float32"), "sgd", data, shuffle=False, epochs=2)
    helpers.assert_same_weights(first, second, atol=1e-5)


def test_class_weights_scale_the_gradient_and_frozen_layers_stay():
    model = helpers.convnet()
    model.layers[0].trainable = model.layers[1].trainable = False
    before = model.get_weights()
    fit(Standard(model), "sgd", class_weight={0: 0, 1: 0, 2: 0})
    np.testing.assert_equal(model.get_weights(), before)
    fit(Standard(model), "sgd", class_weight={0: 0})
    assert [np.array_equal(a, b) for a, b in zip(before, model.get_weights(), strict=True)] == [
        True
    ] * 6 + [False] * 4


@pytest.mark.parametrize(
    ("extra", "whole"), [(augment.Flip(), True), (keras.layers.RandomRotation(0.1), False)]
)
def test_the_step_runs_under_xla(extra, whole):
    trainer = TRADES(
        helpers.convnet(dropout=0.1),
        ATTACK,
        augment=[augment.Shift(), extra],
        ramp=Ramp(steps=1),
        average_decay=0.9,
    )
    trainer.compile(optimizers.Muon(), jit_compile=True)
    losses = trainer.fit(IMAGES, LABELS, batch_size=16, epochs=8, verbose=0).history["loss"]
    assert trainer.jit_compile == whole
    assert losses[-1] < losses[0]


def test_model_checkpoint_saves_the_plain_network(tmp_path):
    model = helpers.convnet()
    fit(
        Madry(model, ATTACK, average_decay=0.9),
        callbacks=[keras.callbacks.ModelCheckpoint(tmp_path / "m.keras")],
    )
    helpers.assert_same_weights(keras.saving.load_model(tmp_path / "m.keras"), model)


def test_a_mixed_loss_has_exactly_the_stated_shares():
    model = helpers.linear(3, helpers.SHAPE, scale=0.1)
    real, other = (IMAGES[:3], LABELS[:3]), (IMAGES[3:6], LABELS[3:6])
    kernel, bias = model.get_weights()

    def gradient(images, labels):
        x = images.reshape(3, -1) / 255
        return x.T @ (helpers.softmax(x @ kernel + bias) - np.eye(3)[labels]) / 3

    fit(
        Standard(model),
        optimizers.SGD(1.0),
        (mix(real, other, 0.45),),
        batch_size=6,
        steps_per_epoch=1,
    )
    np.testing.assert_allclose(
        model.get_weights()[0], kernel - 0.45 * gradient(*real) - 0.55 * gradient(*other), atol=1e-5
    )


def test_a_weight_that_the_output_does_not_use_is_left_alone():
    class Unused(keras.Layer):
        def build(self, _):
            self.spare = self.add_weight(shape=(2,), initializer="ones")

        def call(self, images):
            return images

    model = keras.Sequential([keras.Input(helpers.SHAPE), Unused(), helpers.convnet()])
    losses = fit(Standard(model), epochs=3)["loss"]
    assert losses[-1] < losses[0]
    assert model.get_weights()[0].tolist() == [1, 1]
