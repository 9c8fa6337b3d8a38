import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tf_robust import FGSM, L1, L2, NFGSM, PGD, InputError, Linf, losses, threats
from tf_robust.ground.rng import Rng
from tf_robust.network import Network

from . import helpers

KINDS = [Linf, L2, L1]


def projection(point, image, radius, order):
    """From the optimality conditions, with the multiplier found in float64."""
    move = point - image

    def at(multiplier):
        shrunk = {
            1: np.sign(move) * np.maximum(np.abs(move) - multiplier, 0),
            2: move / (1 + multiplier),
            np.inf: move.clip(-radius, radius),
        }[order]
        return (image + shrunk).clip(0, 1)

    def excess(multiplier):
        return np.linalg.norm(at(multiplier) - image, order) - radius

    return at(0 if excess(0) <= 1e-12 else scipy.optimize.brentq(excess, 0, 1e6))


@pytest.mark.parametrize("kind", KINDS)
@given(seed=st.integers(0, 10**6), radius=st.floats(0.01, 0.99), spread=st.floats(0.001, 3))
def test_projection_is_exact(kind, seed, radius, spread):
    rng = np.random.default_rng(seed)
    images = rng.uniform(-0.3, 1.3, (3, 20)).clip(0, 1).astype(np.float32)
    points = (images + spread * rng.normal(size=images.shape)).astype(np.float32)
    expected = [
        projection(p, x, radius, kind.order)
        for p, x in zip(points.astype(float), images.astype(float), strict=True)
    ]
    np.testing.assert_allclose(
        kind(radius).project(tf.constant(points), tf.constant(images)), expected, atol=1e-5
    )


@pytest.mark.parametrize("kind", KINDS)
@given(seed=st.integers(0, 10**6), radius=st.floats(0.01, 0.99))
def test_samples_lie_in_ball_and_box(kind, seed, radius):
    images = tf.constant(np.random.default_rng(seed).random((4, 3, 3, 2), np.float32).round(1))
    points = kind(radius).sample(images, Rng(seed)).numpy()
    distances = np.linalg.norm((points - images.numpy()).reshape(4, -1), kind.order, axis=1)
    assert 0 < distances.max() <= radius + 1e-6
    assert 0 <= points.min() <= points.max() <= 1


def test_degenerate_gradients_give_finite_l2_steps():
    gradient = tf.constant([[0.0, 0.0], [3e-20, -4e-20], [np.nan, 1.0]])
    direction = L2(1).direction(gradient, tf.fill([3, 2], 0.5))
    np.testing.assert_allclose(direction, [[0, 0], [0.6, -0.8], [0, 1]], rtol=1e-6)


def test_pgd_reports_nan_gradients():
    images = tf.constant([[0.0, 0.5], [0.5, 0.5]])
    attacked = PGD(L2(0.1), noise=0)(lambda x: tf.reduce_sum(x * tf.math.log(x), 1), images, Rng(0))
    assert np.isfinite(attacked.images).all()
    assert attacked.nan_share == 0.5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Linf(8), "8/255"),
        (lambda: L2(128).check_fits((32, 32, 3)), "128/255"),
        (lambda: L1(-1), "positive"),
        (lambda: threats.parse("l3", 1), "linf, l2 or l1"),
        (lambda: threats.parse("l2", "0,5"), "like 0.3"),
        (lambda: PGD(Linf(8 / 255), step_size=2), "same units"),
    ],
)
def test_bad_radii_are_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_fractions_round_trip():
    assert threats.parse("Linf", "8/255") == Linf(8 / 255)
    assert [str(Linf(8 / 255)), str(Linf(0.2)), str(L2(0.5))] == ["ℓ∞ 8/255", "ℓ∞ 0.2", "ℓ2 0.5"]


@pytest.mark.parametrize("kind", KINDS)
def test_pgd_reaches_the_optimum_of_a_linear_loss(kind):
    weights = np.array([3, -2, 1, 0.5], np.float32)
    attack = PGD(kind(0.2), steps=100, relative_step=1)
    points = attack(lambda x: tf.reduce_sum(x * weights, 1), tf.fill([1, 4], 0.5), Rng(0)).images
    dual = {Linf: 1, L2: 2, L1: np.inf}[kind]
    assert (points.numpy() - 0.5) @ weights == pytest.approx(
        0.2 * np.linalg.norm(weights, dual), rel=1e-3
    )


def test_single_step_attacks():
    images = tf.fill([1, 2000], 0.5)
    moves = {
        name: attack(lambda x: tf.reduce_sum(x, 1), images, Rng(0)).images.numpy() - 0.5
        for name, attack in {"fgsm": FGSM(Linf(0.1)), "n": NFGSM(Linf(0.1))}.items()
    }
    np.testing.assert_allclose(moves["fgsm"], 0.1, atol=1e-6)
    assert (moves["n"].min(), moves["n"].max()) == pytest.approx((-0.1, 0.3), abs=0.005)


def test_a_step_below_bfloat16_resolution_moves_the_pixel():
    network = Network(helpers.convnet(), helpers.SHAPE, tf.bfloat16)
    images, attack = tf.fill([1, *helpers.SHAPE], 0.75), FGSM(Linf(0.25 / 255))

    @tf.function
    def run():
        logits_fn = network.frozen()
        return attack(lambda x: losses.log_odds_of_error(logits_fn(x), [0]), images, Rng(0)).images

    points = run()
    assert points.dtype == tf.float32
    assert np.median(np.abs(points - 0.75)) == pytest.approx(0.25 / 255, rel=1e-3)


def test_divergence_matches_float64_at_extreme_logits():
    p, q = np.array([[100.0, -100, 0]]), np.array([[-100.0, 100, 0]])
    first, second = tf.constant(p, tf.float32), tf.constant(q, tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(second)
        divergence = losses.kl_divergence(first, second)
    assert divergence.numpy() == pytest.approx([200])
    np.testing.assert_allclose(
        tape.gradient(divergence, second), helpers.softmax(q) - helpers.softmax(p), atol=1e-6
    )
