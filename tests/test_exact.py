"""The suites against a small ReLU network, whose true distances integer programming gives."""

import functools

import keras
import numpy as np
import pytest
import scipy.optimize

from tf_robust import InputError, Linf, evaluate, threats
from tf_robust.data import Pool
from tf_robust.evaluation import attack, examples, suite_run
from tf_robust.network.gradients import Repaired

from . import helpers
from .test_attacks import driver_for

SHAPE, PIXELS, UNITS, CLASSES, COUNT = (2, 3, 1), 6, 8, 3, 16


@functools.cache
def weights():
    rng = np.random.default_rng(0)
    first, second = 3 * rng.normal(size=(PIXELS, UNITS)), rng.normal(size=(UNITS, CLASSES))
    bias = rng.normal(size=UNITS) * 0.3 - first.sum(0) / 2
    hidden = np.maximum(rng.random((200, PIXELS)) @ first + bias, 0)
    return [np.float32(w) for w in (first, bias, second, -(hidden @ second).mean(0))]


def problem():
    """The network, 8-bit images as floats, and the classes that it gives them."""
    dense = [keras.layers.Dense(UNITS, "relu"), keras.layers.Dense(CLASSES)]
    model = keras.Sequential([keras.Input(SHAPE), keras.layers.Flatten(), *dense])
    model.set_weights(weights())
    images = np.float32(np.random.default_rng(1).integers(256, size=(COUNT, *SHAPE))) / 255
    return model, images, np.argmax(model(images), 1)


def distance_to_lead(pixels, leader, others, norm):
    """The shortest move after which the logit of `leader` is at least those of all `others`."""
    first, bias, second, last = (np.float64(w) for w in weights())
    big = np.abs(first).sum(0) + np.abs(bias)
    sizes = np.eye(PIXELS) if norm == "l1" else np.ones((PIXELS, 1))
    widths = (PIXELS, UNITS, UNITS, sizes.shape[1])

    def at_least(low, *blocks):
        """Columns: the pixels, the hidden units, whether each is on, and the sizes of the move."""
        blocks = [np.zeros((len(low), w)) + b for w, b in zip(widths, blocks, strict=True)]
        return scipy.optimize.LinearConstraint(np.hstack(blocks), low)

    constraints = [
        at_least(bias, -first.T, np.eye(UNITS), 0, 0),
        at_least(-bias - big, first.T, -np.eye(UNITS), -np.diag(big), 0),
        at_least(0 * big, 0, -np.eye(UNITS), np.diag(big), 0),
        at_least(pixels, np.eye(PIXELS), 0, 0, sizes),
        at_least(-pixels, -np.eye(PIXELS), 0, 0, sizes),
        at_least(last[others] - last[leader], 0, second[:, leader] - second[:, others].T, 0, 0),
    ]
    found = scipy.optimize.milp(
        np.repeat([0, 0, 0, 1], widths),
        constraints=constraints,
        integrality=np.repeat([0, 0, 1, 0], widths),
        bounds=scipy.optimize.Bounds(0, np.repeat([1, np.inf, 1, np.inf], widths)),
    )
    return found.fun if found.success else np.inf


@functools.cache
def true_distances(norm):
    _, images, labels = problem()
    return np.array(
        [
            min(distance_to_lead(image.ravel(), c, [label], norm) for c in {0, 1, 2} - {label})
            for image, label in zip(images, labels, strict=True)
        ]
    )


@pytest.mark.parametrize(
    ("norm", "suite"), [("linf", "standard"), ("linf", "fast"), ("l1", "fast")]
)
def test_a_suite_breaks_exactly_the_images_that_can_be_broken(norm, suite):
    truth = true_distances(norm)
    radii = [1.02 * radius for radius in np.sort(truth)[[5, 10] if suite == "fast" else [10]]]
    results = evaluate(*problem(), [threats.parse(norm, radius) for radius in radii], suite=suite)
    for result in results.threats:
        np.testing.assert_equal(result.robust, truth > result.threat.epsilon)


@pytest.mark.parametrize("name", ["apgd", "annealed"])
def test_shrinking_steps_find_a_small_pocket_inside_the_ball(name):
    """The model errs only within ℓ1 0.04 of mid-grey, which steps that stay long jump over."""
    dense = [keras.layers.Dense(2 * PIXELS, "relu"), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input(SHAPE), keras.layers.Flatten(), *dense])
    signs, total = np.c_[np.eye(PIXELS), -np.eye(PIXELS)], np.tile([1, 0], (2 * PIXELS, 1))
    model.set_weights([signs, -signs.sum(0) / 2, total, np.array([0, 0.04])])
    images = np.float32(np.random.default_rng(0).uniform(0.3, 0.7, (COUNT, *SHAPE)))
    driver = driver_for(model, images, np.zeros(COUNT), Linf(0.3))
    search = driver.attacks.apgd if name == "apgd" else driver.attacks.annealed(Repaired())
    assert np.isposinf(driver.run(name, search, 100, np.arange(COUNT), 0.3)).all()


def test_the_fast_suite_finds_units_that_are_switched_off():
    """One unit only wakes near a corner of the ball, and the exact gradient leads away from it."""
    dense = [keras.layers.Dense(2, "relu"), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Flatten(), *dense])
    signs = np.random.default_rng(0).choice([-1, 1], 64)
    first, bias = np.c_[signs, -signs / 64], np.array([-signs.sum() / 2 - 64 * 0.09, 1])
    model.set_weights([first, bias, np.array([[0, 3], [0, 0.1]]), np.array([1, 0])])
    arguments = (model, np.full((4, 8, 8, 1), 0.5), np.zeros(4, int), Linf(0.1))
    assert evaluate(*arguments, suite="pgd", pixels="0-1").robust_accuracy == 1
    assert evaluate(*arguments, suite="fast", pixels="0-1").robust_accuracy == 0


def test_several_blocks_of_sorted_images_give_the_true_answers(monkeypatch):
    monkeypatch.setattr(suite_run, "_BLOCK_PIXELS", 5 * PIXELS)
    model, images, labels = problem()
    order = np.argsort(labels)
    images, labels, truth = images[order], labels[order], true_distances("linf")[order]
    threat = Linf(helpers.splitting_radius(truth))
    assert len(list(suite_run.blocks(Pool.of(images, labels)))) == 4
    results = evaluate(
        model, images, labels, threat, suite="fast", distances=6, keep_adversarial=True
    )
    (result,), stored = results.threats, results.per_image()
    np.testing.assert_equal(result.robust, truth > threat.epsilon)
    np.testing.assert_equal(np.argmax(model(result.adversarial), 1) == labels, result.robust)
    assert [example.row for example in result.gallery] == list(np.flatnonzero(~result.robust)[:8])
    assert {0, 2} <= set(labels[stored["distance_row"]])
    ratios = stored["distance_linf"] / truth[stored["distance_row"]]
    assert ratios.min() > 0.999
    assert np.median(ratios) < 1.02


@pytest.mark.parametrize(("norm", "radius"), [("linf", 0.2), ("l2", 0.35), ("l1", 0.5)])
def test_kept_examples_use_the_radius_and_replay_as_8_bit_files(norm, radius):
    (model, images, labels), threat = problem(), threats.parse(norm, radius)
    results = evaluate(model, images, labels, threat, suite="pgd", keep_adversarial=True)
    (result,) = results.threats
    files = np.uint8(np.rint(result.adversarial * 255))
    lengths = np.linalg.norm((files / 255 - images).reshape(COUNT, -1), threat.order, axis=1)
    fooled = np.argmax(model(files / 255), 1) != labels
    np.testing.assert_equal(fooled, ~result.robust)
    assert 0.95 * radius < lengths[fooled].min() <= lengths.max() < 1.0001 * radius
    assert results.to_dict()["threats"][0]["hold_in_8_bits"] == fooled.sum() > 4
    assert f"{fooled.sum()} still fool the model as 8-bit files" in str(results)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_rounding_to_8_bits_never_leaves_the_ball(norm):
    rng = np.random.default_rng(0)
    images = np.float32(rng.integers(256, size=(20, 8, 8, 1))) / 255
    moves = rng.choice([-1, 1], images.shape) * 2.7 / 255
    threat = threats.parse(norm, np.linalg.norm(moves[0].ravel(), threats.parse(norm, 0.1).order))
    levels = 255 * examples.in_8_bits(np.float32(np.clip(images + moves, 0, 1)), images, threat)
    np.testing.assert_allclose(levels, np.rint(levels), atol=1e-4)
    lengths = np.linalg.norm((levels / 255 - images).reshape(20, -1), threat.order, axis=1)
    assert 0.7 * threat.epsilon < lengths.min() <= lengths.max() <= threat.epsilon


@pytest.mark.parametrize("targeted", [False, True])
def test_attack_fools_the_model_wherever_that_can_be_done(targeted):
    model, images, labels = problem()
    truth, targets = true_distances("linf"), (labels + 1) % 3 if targeted else None
    if targeted:
        pairs = zip(images.reshape(COUNT, -1), targets, strict=True)
        truth = np.array([distance_to_lead(x, t, [t - 1, t - 2], "linf") for x, t in pairs])
    radius = helpers.splitting_radius(truth)
    found = attack(model, np.uint8(np.rint(images * 255)), labels, Linf(radius), targets)
    answers = np.argmax(model(found), 1)
    np.testing.assert_equal(answers == targets if targeted else answers != labels, truth < radius)
    np.testing.assert_allclose(found[truth > radius], images[truth > radius], atol=1e-7)
    assert np.abs(found - images).max() <= radius * 1.0001


@pytest.mark.parametrize("targets", [3, -1, [0, 1], 0.5, "cat"])
def test_attack_refuses_targets_that_are_not_classes(targets):
    with pytest.raises(InputError, match="targets"):
        attack(*problem(), Linf(0.1), targets)


def test_there_is_no_robust_accuracy_without_a_threat():
    assert evaluate(*problem()).robust_accuracy is None
