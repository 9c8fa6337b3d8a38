"""Randomised smoothing: soundness by simulation, radii against a closed form, and serving."""

from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

import tf_robust
from tf_robust import InputError, Runtime
from tf_robust.augment.voting import decisive
from tf_robust.evaluation import certifying, journal
from tf_robust.evaluation.sequential import Looks, lower_bound

from . import helpers

SIGMA = 0.25


def simulated(looks, chance, count, stops):
    """The radii and the draws of `count` images whose class wins with probability `chance`."""
    rng, going = np.random.default_rng(0), np.ones(count, bool)
    hits, radius, draws = np.zeros(count, int), np.zeros(count), np.zeros(count, int)
    for look, more in enumerate(np.diff([0, *looks.counts])):
        hits += rng.binomial(more, chance, count)
        draws += more * going
        radius = np.maximum(radius, looks.radius(hits, look) * going)
        going &= ~stops(hits, look, radius)
    return radius, draws


@pytest.mark.parametrize("chance", [0.5, 0.69, 0.84, 0.977, 0.998])
def test_certificates_fail_no_more_often_than_alpha_whenever_drawing_stops(chance):
    looks, truth = Looks.of(1.0, 100_000, 0.1), scipy.stats.norm.ppf(chance)
    # The second rule is the worst there can be: it stops as soon as a certificate is wrong.
    for stops in (lambda *state: ~looks.goes_on(*state), lambda hits, look, proved: proved > truth):
        failures = np.mean(simulated(looks, chance, 3000, stops)[0] > truth)
        assert failures <= 0.1
    assert failures > 0.02


def test_stopping_early_saves_most_draws_and_loses_few_radii():
    looks = Looks.of(1.0)
    chances = scipy.stats.norm.cdf(np.linspace(0, 4, 2000))
    radius, draws = simulated(looks, chances, 2000, lambda *state: ~looks.goes_on(*state))
    hits = np.random.default_rng(1).binomial(100_000, chances)
    whole = scipy.stats.norm.ppf(lower_bound(hits, 100_000, 0.001))
    assert draws.mean() < 20_000
    for level in looks.radii:
        assert np.mean(radius >= level) >= np.mean(whole >= level) - 0.005


def test_the_bounds_are_those_of_the_exact_binomial_test():
    for hits in (0, 1, 70, 100):
        exact = scipy.stats.binomtest(hits, 100, alternative="greater").proportion_ci(0.999).low
        assert lower_bound(np.array(hits), 100, 0.001) == pytest.approx(exact)
    for first, second in ((11, 0), (10, 0), (67, 33), (66, 34), (0, 0)):
        exact = first and scipy.stats.binomtest(first, first + second).pvalue <= 0.001
        assert bool(decisive(np.float64(first), np.float64(second), 0.001)) == bool(exact)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"draws": 5}, "at least --draws=21|at least draws=21"),
        ({"draws": 1000, "radii": [0.75]}, "draws=5627"),
        ({"radii": [5]}, "larger"),
        ({"sigma": 64}, r"in \[0, 1\]"),
        ({"alpha": 0.999}, "such as 0.001"),
    ],
)
def test_settings_that_can_prove_nothing_are_refused(settings, remedy):
    with pytest.raises(InputError, match=remedy):
        Looks.of(**{"sigma": SIGMA, **settings})


@pytest.fixture(scope="module")
def linear():
    """Two classes, so that smoothing changes no answer and the radius is the plane's distance."""
    model = helpers.linear(2)
    kernel, bias = model.get_weights()
    normal = kernel[:, 1] - kernel[:, 0]
    length = np.linalg.norm(normal)
    distances = np.r_[-0.3, 0, 0.06, 0.19, 0.31, 0.44, 0.56, 0.69]
    labels = np.arange(8) % 2
    along = distances * (2 * labels - 1) - (normal.sum() / 2 + bias[1] - bias[0]) / length
    images = 0.5 + along[:, None] * normal / length
    return model, images.reshape(-1, 4, 4, 3).astype(np.float32), labels, distances


def test_the_true_radius_lies_between_the_certified_and_the_attacked(linear):
    model, images, labels, truth = linear
    results = tf_robust.certify(model, images, labels, SIGMA, pixels="0-1")
    certificate = results.certificate
    assert results.predictions[:2].tolist() == [1, -1]
    assert not certificate.radius[:2].any()
    assert certificate.broken_at[0] == 0
    assert (certificate.radius[2:] <= truth[2:]).all()
    for radius in certificate.looks.radii:
        np.testing.assert_array_equal(certificate.certified(radius), truth > radius)
        assert certificate.unbroken(radius)[truth > radius].all()
        assert not certificate.unbroken(radius)[truth < radius - 0.1].any()


def test_neither_an_interruption_nor_replicas_change_a_certificate(
    linear, tmp_path, monkeypatch, two_replicas
):
    monkeypatch.setattr(certifying, "_BLOCK_VALUES", 2 * 48)
    monkeypatch.setattr(journal, "_SECONDS_BETWEEN_SAVES", 0)
    options, shares = {"draws": 1234, "attack": False, "pixels": "0-1"}, []

    def certify(**more):
        return tf_robust.certify(*linear[:3], SIGMA, **options, **more).certificate

    def interrupt(doing, share):
        if share >= 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        certify(workdir=tmp_path / "out", on_progress=interrupt)
    resumed = certify(workdir=tmp_path / "out", on_progress=lambda _, share: shares.append(share))
    assert shares == [0.5, 0.75]
    with two_replicas.scope(), Runtime(eval_batch_size=150):
        np.testing.assert_array_equal(certify().radius, resumed.radius)
    np.testing.assert_array_equal(np.load(tmp_path / "out/examples.npz")["radius"], resumed.radius)


def test_the_export_votes_as_the_closed_form_says_and_abstains_on_the_boundary(linear, tmp_path):
    model, images, labels, truth = linear
    path = tf_robust.export(model, tmp_path / "served", sigma=SIGMA, draws=2010, pixels="0-1")
    served = tf.saved_model.load(str(path))
    answers = [served.signatures["serve_float"](images=images) for _ in range(3)]
    shares = np.array([answer["probabilities"] for answer in answers])
    np.testing.assert_allclose(shares.sum(2), 1, atol=1e-5)
    expected = scipy.stats.norm.cdf(truth / SIGMA)
    np.testing.assert_allclose(shares.mean(0)[np.arange(8), labels], expected, atol=0.04)
    assert not np.array_equal(shares[0], shares[1])
    assert (
        sum(answer["class_name"][1] == "" and bool(answer["abstains"][1]) for answer in answers) > 1
    )
    assert not answers[0]["abstains"].numpy()[2:].any()


@pytest.mark.usefixtures("in_a_folder_with_data")
def test_the_recipe_mixes_with_a_proxy_and_its_run_knows_its_noise(command):
    images, labels = helpers.blobs(30, seed=1)
    np.savez("proxy.npz", image=images, label=labels)
    flags = "--data=data.npz --proxy=proxy.npz --model=small_cnn --epochs=3 --batch_size=8"
    train = ["train", "--gin_file=certified", *flags.split(), "--sigma=0.1", "--workdir=run"]
    assert "no threat" in command(*train, "--epsilon=0.1", status=2)
    command(*train, "--limit=3", "--gin_param=Stage.augment=[]")
    assert helpers.results("run")["certified"]["0.1"] == 1
    assert (
        "abstains"
        in tf.saved_model.load("run/saved_model/1").signatures["serving_default"].structured_outputs
    )
    certify = "certify --model=run --radius=0.1 --limit=3 --noattack --workdir=out"
    command(*certify.split(), "--require=certified.0.1<0.5", status=3)
    page = Path("out/report.html").read_text()
    assert "for the smoothed classifier" in page
    assert "at most 0.001" in page
    helpers.write_folders(Path("files"), images[:3], labels[:3], "012")
    assert [found.class_name for found in tf_robust.predict("run", "files")] == ["0", "1", "2"]
