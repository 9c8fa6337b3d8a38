"""Every evaluation attack against linear models, whose nearest adversarial example is known."""

import numpy as np
import pytest

from tf_robust import Linf, threats
from tf_robust.attacks.apgd import CROSS_ENTROPY, DLR
from tf_robust.evaluation.driver import AttackSet, Driver
from tf_robust.evaluation.ledger import Ledger
from tf_robust.network import OpenedModel
from tf_robust.network.gradients import Repaired

from . import helpers

NORMS = ["linf", "l2", "l1"]


def driver_for(model, images, labels, threat):
    classifier = OpenedModel.of(model).classifier(images.shape[1:])
    logits = classifier.logits(images)
    ledger = Ledger(classifier, [threat], images, labels.astype(np.int32), logits.argmax(1))
    return Driver(ledger, AttackSet(classifier, threat), logits, 0, 0)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("attack", "iterations", "aim", "slack"),
    [
        ("apgd", 100, CROSS_ENTROPY, 1.02),
        ("apgd", 100, DLR, 1.02),
        ("annealed", 20, -1, 1.02),
        ("fab", 30, None, 1.02),
        ("square", 3000, -1, 1.6),
    ],
)
def test_an_attack_succeeds_just_beyond_the_true_distance_and_never_inside(
    norm, attack, iterations, aim, slack
):
    model, images, labels = helpers.linear_problem(classes=2, count=8)
    truth = helpers.exact_distances(model, images, labels, norm)
    driver = driver_for(model, images, labels, threats.parse(norm, 0.5))
    search, rows = getattr(driver.attacks, attack), np.arange(8)
    if attack == "annealed":
        search = search(Repaired())
    if norm != "linf" and attack == "square":
        slack = 5  # Its smooth patches cannot follow a gradient that is pure noise.
    elif norm == "l1" and "apgd" in attack:
        slack = 1.15  # Its steps stop shrinking at a tenth of the radius.
    targets = 1 - labels if aim is None else aim
    assert not np.isposinf(
        driver.run(attack, search, iterations // 3, rows, 0.99 * truth, targets)
    ).any()
    assert np.isposinf(driver.run(attack, search, iterations, rows, slack * truth, targets)).all()
    assert (driver.ledger.distance >= truth * (1 - 1e-4)).all()


def test_apgd_checkpoints_are_the_published_ones():
    driver = driver_for(*helpers.linear_problem(), Linf(0.1))
    assert np.flatnonzero(driver.attacks.apgd.plan(100, None)[:, 0]).tolist() == [
        22,
        41,
        57,
        70,
        80,
        87,
        93,
        99,
    ]


@pytest.mark.parametrize("attack", ["apgd", "annealed"])
def test_an_example_fares_the_same_alone_and_in_a_batch(attack):
    images, _ = helpers.blobs(8)
    model = helpers.convnet(5)
    images = (images / 255).astype(np.float32)
    driver = driver_for(model, images, np.argmax(model(images), 1), Linf(0.002))

    search = driver.attacks.apgd if attack == "apgd" else driver.attacks.annealed(Repaired())

    def scores(rows):
        return driver.run(attack, search, 30, np.array(rows), 0.002)

    together = scores(range(8))
    assert np.isfinite(together).sum() > 4
    np.testing.assert_allclose([scores([row])[0] for row in range(8)], together, atol=1e-5)


class TestLedger:
    @pytest.fixture
    def ledger(self):
        """Images are wrong once their one pixel passes 0.6. The last is wrong already."""
        model = helpers.linear(2, (1, 1, 1))
        model.set_weights([np.array([[0, 1.0]]), np.array([0.6, 0])])
        images = np.float32([0.51, 0.51, 0.9]).reshape(3, 1, 1, 1)
        return driver_for(model, images, np.zeros(3), Linf(0.1)).ledger

    @pytest.mark.parametrize(
        ("pixel", "broken"),
        [
            (np.float32(0.51) + np.float32(0.1), True),
            (0.6101, False),
            (0.59, False),
            (np.nan, False),
        ],
    )
    def test_only_misclassified_points_of_the_ball_count(self, ledger, pixel, broken):
        ledger.submit(np.array([0]), np.float32([[pixel]]), "a")
        assert ledger.broken_by[0].tolist() == ["a" if broken else "", "", "misclassified"]

    def test_points_outside_the_box_are_rejected(self, ledger):
        assert not ledger.submit(np.array([0]), np.float32([[1.01]]), "a").any()

    def test_restarts_that_each_break_half_leave_nothing(self, ledger):
        for proposals in ([[0.605], [0.5]], [[0.5], [0.605]]):
            ledger.submit(np.arange(2), np.float32(proposals), "a")
        assert len(ledger.survivors(Linf(0.1))) == 0
