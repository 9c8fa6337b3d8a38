"""Patches and poses: the verifier, the searches against closed forms, training, and the report."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tf_robust
from tf_robust import InputError, Linf, Patch, PatchPGD, Spatial, WorstOfK, evaluation, losses
from tf_robust.attacks.training import as_attack, parts
from tf_robust.cli import main
from tf_robust.evaluation.ledger import Ledger
from tf_robust.ground.rng import Rng
from tf_robust.network import OpenedModel
from tf_robust.recipes import jobs
from tf_robust.threats import from_dict

from . import helpers

SHAPE = (6, 7, 3)


def worst_margins(model, images, labels, side):
    """For a linear model, the largest margin that any patch gives any wrong class."""
    kernel, bias = (weight.astype(np.float64) for weight in model.get_weights())
    worst = []
    for image, label in zip(images, labels, strict=True):
        slopes = (kernel - kernel[:, [label]]).T.reshape(-1, *image.shape)
        gains = np.maximum(slopes * (1 - image), -slopes * image).sum(3)
        windows = np.lib.stride_tricks.sliding_window_view(gains, (side, side), (1, 2))
        margins = (slopes * image).sum((1, 2, 3)) + bias - bias[label]
        worst.append(np.delete(margins + windows.sum((3, 4)).max((1, 2)), label).max())
    return np.array(worst)


@pytest.fixture(scope="module")
def linear():
    """A linear model with images of which a 2×2 patch breaks about half."""
    model = helpers.linear(4, SHAPE)
    kernel, rng = model.get_weights()[0], np.random.default_rng(2)
    labels = np.arange(24) % 4
    pull = rng.uniform(0.05, 0.2, (24, 1)) * kernel.T[labels]
    images = np.clip(rng.uniform(0.4, 0.6, pull.shape) + pull, 0, 1).reshape(-1, *SHAPE)
    return model, (np.rint(images * 255) / 255).astype(np.float32), labels


def test_the_search_finds_exactly_the_patches_that_exist(linear):
    model, images, labels = linear
    truth = worst_margins(model, images, labels, 2) < 0
    assert 4 < truth.sum() < 20
    examples = tf_robust.attack(model, images, labels, Patch(0.1), pixels="0-1")
    np.testing.assert_array_equal(np.argmax(model(examples), 1) == labels, truth)
    for changed in (examples != images).any(3)[~truth]:
        assert all(np.ptp(lines) < 2 for lines in np.nonzero(changed))


def test_queries_alone_find_the_patches_of_a_model_without_gradients(linear):
    model, images, labels = linear
    kernel, bias = model.get_weights()
    results = evaluation.evaluate(
        lambda x: x.reshape(len(x), -1) @ kernel + bias, images, labels, Patch(0.1), pixels="0-1"
    )
    (found,), truth = results.threats, worst_margins(model, images, labels, 2) < 0
    assert found.black_box
    assert found.robust[truth].all()
    assert found.robust[~truth].mean() <= 0.25


def test_the_verifier_refuses_a_change_outside_the_threat():
    model = keras.Sequential([keras.Input(SHAPE), keras.layers.Flatten(), keras.layers.Dense(2)])
    model.set_weights([np.zeros((126, 2)), np.array([0, 1])])
    classifier = OpenedModel(model, "always 1", SHAPE, None).classifier(SHAPE)
    images, zeros = np.zeros((3, *SHAPE), np.float32), np.zeros(3, int)
    patched = images.copy()
    patched[0, 1:3, 5:7], patched[1, [0, 2], 0], patched[2, 0, 0] = 1, 1, 1.5
    poses = np.array([[1, -1, 1], [1.01, 0, 0], [0, 0, -1.01]], np.float32)
    for threat, proposals in ((Patch(0.1), patched), (Spatial(30, 0.1), poses)):
        ledger = Ledger(classifier, [threat], images, zeros, zeros)
        ledger.submit(np.arange(3), proposals, "test")
        assert ledger.survivors(threat).tolist() == [1, 2]


def test_poses_are_the_same_for_attacks_the_verifier_and_numpy():
    rng = np.random.default_rng(0)
    images, poses = rng.random((5, *SHAPE), np.float32), rng.uniform(-1, 1, (5, 3))
    threat = Spatial(40, 0.3)
    ours = threat.posed(tf.constant(images), tf.constant(poses, tf.float32))
    np.testing.assert_allclose(ours, threat.measured(images, poses)[0], atol=1e-5)
    square, threat = images[:1, :6, :6], Spatial(90, 1 / 3)
    turned, shifted = threat.measured(square.repeat(2, 0), np.array([[1, 0, 0], [0, 1, 0]]))[0]
    np.testing.assert_allclose(turned, np.rot90(square[0]), atol=1e-6)
    np.testing.assert_allclose(shifted, np.pad(square[0, :, 2:], [(0, 0), (0, 2), (0, 0)]), 0, 1e-6)


def test_the_grid_leaves_the_images_that_a_dense_search_leaves(linear):
    (model, images, labels), threat = linear, Spatial(25, 0.0)
    poses = np.linspace(-1, 1, 201)[:, None] * [1, 0, 0]
    truth = [
        (np.argmax(model(threat.measured(image[None].repeat(201, 0), poses)[0]), 1) == label).all()
        for image, label in zip(images, labels, strict=True)
    ]
    assert 0 < sum(truth) < 24
    results = evaluation.evaluate(model, images, labels, threat, suite="fast", pixels="0-1")
    np.testing.assert_array_equal(results.robust, truth)


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: Patch(5), "is 0.05"),
        (lambda: Patch(0.5).check_fits((4, 32, 3)), "at most 0.125"),
        (lambda: Patch(0.001).check_fits((10, 10, 3)), "at least 0.01"),
        (lambda: Spatial(30, 3), "is 0.1"),
        (lambda: Spatial(), "such as 30"),
        (lambda: tf_robust.PGD(Patch(0.1)), "PatchPGD"),
    ],
)
def test_a_threat_that_makes_no_sense_is_refused(make, remedy):
    with pytest.raises(InputError, match=remedy):
        make()


def test_threats_survive_a_file():
    for threat in (Linf(8 / 255), Patch(0.05), Spatial(0, 0.1)):
        assert from_dict(json.loads(json.dumps(threat.to_dict()))) == threat


def test_training_attacks_stay_in_their_threats_and_a_list_takes_the_worst(linear):
    model, images, labels = linear

    def loss(x):
        return losses.margin(model(x), labels)

    def run(attack):
        return tf.function(lambda x: as_attack(attack)(loss, x, Rng(0)).images)(images).numpy()

    patched = run(PatchPGD(Patch(0.1), 5))
    assert (Patch(0.1).measured(images, patched)[1] <= 0.1).all()
    clean, worst = loss(images).numpy(), worst_margins(model, images, labels, 2)
    assert np.mean(loss(patched) - clean) > 0.5 * np.mean(worst - clean)
    once, often = (np.mean(loss(run(WorstOfK(Spatial(20, 0.1), k)))) for k in (1, 10))
    assert often > once
    both = run([PatchPGD(Patch(0.1), 5), Linf(0.07)])
    assert (loss(both) >= loss(patched) - 1e-5).numpy().all()
    assert 0 < (both == patched).all((1, 2, 3)).sum() < 24


@pytest.mark.usefixtures("in_a_folder_with_data")
@pytest.mark.parametrize(
    ("flags", "threats"),
    [
        ("--gin_file=madry --patch=0.1", [Patch(0.1)]),
        ("--gin_file=trades --epsilon=0.1 --rotation=10", [Linf(0.1), Spatial(10)]),
        ("--gin_file=spatial --rotation=10 --epsilon=0.1", [Linf(0.1), Spatial(10, 0.1)]),
    ],
)
def test_flags_choose_what_is_trained_against_and_evaluated(flags, threats):
    common = ["--data=data.npz", "--model=small_cnn", "--workdir=run"]
    training, _ = jobs.plan_training(main.parse("train", [*flags.split(), *common]))
    assert training.experiment.threats == threats
    assert {part.threat for part in parts(training.stages[0].trainer.attack)} == set(threats)


@pytest.mark.usefixtures("in_a_folder_with_data")
def test_a_run_trains_on_both_and_reports_their_union_and_a_sticker(command):
    train = "train --gin_file=madry --data=data.npz --model=small_cnn --epochs=1 --workdir=run"
    flags = [*train.split(), "--batch_size=8", "--patch=0.1", "--limit=6"]
    assert "Every threat" in command(*flags, "--rotation=20", "--translation=1/8")
    results, examples = helpers.results("run"), np.load("run/examples.npz")
    assert [found["norm"] for found in results["threats"]] == ["patch", "spatial"]
    union = examples["robust_patch_0.1"] & examples["robust_spatial_20_0.125"]
    assert results["robust_accuracy"] == union.mean()
    patch = results["threats"][0]
    assert patch["robust_accuracy"] <= patch["universal"]["accuracy"] <= results["clean_accuracy"]
    assert patch["universal"]["fitted_on"].endswith(" training images")
    assert Image.open("run/universal_patch_0.1.png").mode == "RGBA"
    assert "a sticker of 2×2 pixels" in Path("run/report.html").read_text()
    assert "kind of threat changed" in command(*flags, status=2)
