"""Models whose gradients lie, each of which decides as a linear model with a known answer does."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_robust import Linf, evaluate, write_report
from tf_robust.evaluation import audit
from tf_robust.network import OpenedModel
from tf_robust.network.gradients import Estimated, Own, Repaired

from . import helpers

SHAPE = (4, 4, 3)
MOST = np.float32(np.arange(48).reshape(SHAPE) % 10 > 0)
TABLE = np.linspace(0, 1, 4097, dtype=np.float32)


def same(x):
    return x


@tf.custom_gradient
def reversed_gradient(x):
    return tf.identity(x), lambda upstream: -upstream


def in_python(x):
    return tf.reshape(tf.numpy_function(np.copy, [x], tf.float32), tf.shape(x))


def partly_stopped(x):
    return MOST * x + (1 - MOST) * tf.stop_gradient(x)


def through_integers(x):
    return tf.cast(tf.cast(tf.round(x * 4096), tf.int32), tf.float32) / 4096


def looked_up(x):
    return tf.gather(TABLE, tf.cast(tf.round(x * 4096), tf.int32))


def noisy_decoy(z):
    return tf.stop_gradient(z) + 1e-3 * tf.reverse(z, [1]) + 1e-3 * tf.random.normal(tf.shape(z))


def hard_labels(z):
    return 10 * tf.one_hot(tf.argmax(z, 1), z.shape[1])


def wrapped(model, before=same, after=same):
    first = keras.layers.Lambda(before, output_shape=model.input_shape[1:])
    last = keras.layers.Lambda(after, output_shape=model.output_shape[1:])
    return keras.Sequential([keras.Input(model.input_shape[1:]), first, model, last])


def audited(model, images=None):
    images = helpers.linear_problem()[1] if images is None else images
    classifier = OpenedModel.of(model, "0-1").classifier(images.shape[1:])
    return audit.Auditor(classifier, images)(Linf(0.05))


@pytest.mark.parametrize(
    ("before", "after", "fault"),
    [
        (partly_stopped, same, "does not predict"),
        (reversed_gradient, same, "does not predict"),
        (through_integers, same, "does not exist"),
        (in_python, same, "does not exist"),
        (lambda x: tf.quantization.fake_quant_with_min_max_args(x, 0, 1, 16), same, ""),
        (lambda x: x + 1e-6 * tf.sqrt(x), same, "is NaN"),
        (same, noisy_decoy, "does not predict"),
        (lambda x: x + tf.random.normal(tf.shape(x)), tf.tanh, ""),
    ],
)
def test_the_audit_names_the_fault_and_confirms_the_repair(before, after, fault):
    found = audited(wrapped(helpers.linear(scale=0.1), before, after))
    assert fault in found.fault
    assert bool(fault) == bool(found.fault)
    assert (found.guides, found.exact, found.trusted) == ((Repaired(),), True, True)


def test_sound_models_pass_with_loops_and_pooling():
    stack = [keras.layers.Conv2D(4, 2, activation="relu6"), keras.layers.MaxPooling2D(2, 1)]
    stack += [keras.layers.LayerNormalization(), keras.layers.Reshape((4, 4))]
    model = keras.Sequential([keras.Input(SHAPE), *stack, keras.layers.GRU(3)])
    assert audited(model) == audit.Audit("", (Repaired(),))


def test_a_true_gradient_that_misses_the_jumps_is_not_trusted():
    found = audited(wrapped(helpers.linear(), after=lambda z: hard_labels(z) - 1e-3 * z))
    assert found.fault
    assert not found.trusted


def test_a_gradient_is_not_estimated_for_large_images(monkeypatch):
    monkeypatch.setattr(audit, "LARGEST_ESTIMATED", 47)
    found = audited(wrapped(helpers.linear(), looked_up))
    assert (found.guides, found.trusted) == ((), False)


def test_a_constant_model_has_nothing_to_hide():
    assert audited(helpers.linear(scale=0)).trusted


@pytest.mark.parametrize("guide", [Own(), Repaired(), Estimated(1e-2)])
def test_each_gradient_of_a_smooth_model_is_the_closed_form(guide):
    rng = np.random.default_rng(0)
    kernel, points = rng.normal(size=(6, 3)), rng.random((4, 6))
    slope = rng.normal(size=(4, 3))
    inner = tf.function(lambda x: tf.tanh(x @ np.float32(kernel)))
    gradient = tf.function(lambda x: guide(inner, x)[1](tf.constant(slope, tf.float32)))
    truth = (slope / np.cosh(points @ kernel) ** 2) @ kernel.T
    np.testing.assert_allclose(gradient(np.float32(points)), truth, atol=0.01)


@pytest.mark.parametrize(
    ("before", "after", "suite", "name"),
    [
        (partly_stopped, same, "saved", "fast suite + repaired gradients"),
        (reversed_gradient, same, "pgd", "PGD-20 + repaired gradients"),
        (looked_up, same, "fast", "fast suite + estimated gradients + Square"),
        (same, noisy_decoy, "standard", "AutoAttack, randomised + repaired gradients + Square"),
    ],
)
def test_the_figure_is_the_true_one_under_a_name_that_says_what_ran(
    before, after, suite, name, tmp_path
):
    base, images, labels = helpers.linear_problem(classes=3, count=12)
    truth = helpers.exact_distances(base, images, labels, "linf")
    threat, model = Linf(helpers.splitting_radius(truth)), wrapped(base, before, after)
    if suite == "saved":
        model.export(tmp_path, verbose=False)
        model, suite = tmp_path, "fast"
    results = evaluate(model, images, labels, threat, suite=suite, pixels="0-1")
    np.testing.assert_equal(results.threats[0].robust, truth > threat.epsilon)
    assert results.threats[0].attack == name
    assert results.robust_accuracy == np.mean(truth > threat.epsilon)
    assert "own gradient" in str(results)


def test_a_figure_that_no_attack_can_establish_is_unknown_everywhere(tmp_path):
    base, images, labels = helpers.linear_problem(count=8)
    model = wrapped(base, after=hard_labels)
    results = evaluate(model, images, labels, Linf(0.02), suite="fast", distances=True)
    assert results.robust_accuracy is None
    assert results.summary()[1].accuracy is None
    assert "unknown" in str(results).splitlines()[2]
    write_report(results, tmp_path, before=results)
    (entry,) = json.loads((tmp_path / "results.json").read_text())["threats"]
    assert (entry["robust_accuracy"], entry["interval"], entry["by_class"]) == (None,) * 3
    assert entry["at_most"] > 0
    assert "robust_linf_0.02" not in np.load(tmp_path / "examples.npz")
    assert "<b>unknown</b>" in (tmp_path / "report.html").read_text()
