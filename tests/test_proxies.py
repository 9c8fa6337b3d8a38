import tracemalloc
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tf_robust import FlowMatching, Sampler, load, models, optimizers
from tf_robust.cli import main
from tf_robust.data import Pool, Seen, mix, shards, storage
from tf_robust.proxies import selection
from tf_robust.proxies.discriminators import Discrimination
from tf_robust.proxies.neighbours import Neighbours
from tf_robust.recipes import jobs
from tf_robust.runtime import hardware

from . import helpers
from .helpers import SMALL, results

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")

GENERATE = [
    *("generate", "--data=data.npz", "--epochs=1", "--batch_size=8"),
    *("--gin_param=Stage.steps_per_epoch=2", "--gin_param=unet.widths=(4,)"),
    "--gin_param=Sampler.steps=2",
]


def test_the_generator_learns_each_class():
    images, labels = helpers.blobs(96)
    generator = models.unet(helpers.SHAPE, 3, widths=(16, 16), patch=4)
    trainer = FlowMatching(generator, average_decay=0.9)
    trainer.compile(optimizers.Muon(0.05, adam_ratio=0.2))
    trainer.fit(images, labels, 32, steps_per_epoch=250, verbose=0)
    samples = Sampler(generator)(labels[:30])
    means = np.stack([images[labels == label].mean(0) for label in range(3)])
    errors = np.abs(samples[:, None] - means).mean((2, 3, 4))
    np.testing.assert_equal(errors.argmin(1), labels[:30])
    assert errors.min(1).mean() < 25


@pytest.mark.parametrize("shape", [(7, 9, 1), (70, 33, 3)])
def test_the_unet_keeps_any_image_shape(shape):
    assert models.unet(shape, 0, widths=(4, 4, 4)).output_shape == (None, *shape)


@pytest.mark.parametrize("avx2_alone", [False, True])
def test_sampling_follows_the_flow_of_a_known_denoiser(avx2_alone, monkeypatch):
    monkeypatch.setattr(hardware, "has_avx2_alone", lambda: avx2_alone)
    noisy, time, label = keras.Input((2, 2, 1)), keras.Input((1,)), keras.Input((2,))
    offset = keras.ops.reshape(0.1 * label[:, 1:] - 0.05 * time, (-1, 1, 1, 1))
    sampler = Sampler(keras.Model([noisy, time, label], 0.2 * noisy + offset), steps=3, guidance=2)
    labels = np.array([0, 1, 1])
    points = np.random.default_rng(5).standard_normal((3, 2, 2, 1), np.float32).astype(float)
    for t in (0, 1 / 3, 2 / 3):
        clean = 0.2 * points + 2 * 0.1 * labels[:, None, None, None] - 0.05 * t
        points += (clean - points) / (1 - t) / 3
    np.testing.assert_allclose(sampler(labels, seed=5), (points + 1) * 127.5, atol=0.51)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.floats(0.05, 1))
def test_selection_keeps_the_best_of_each_class_in_proportion(labels, share):
    count = max(int(share * len(labels)), 1)
    merits = np.random.default_rng(0).permutation(len(labels))
    kept = selection.best_of_each_class(Pool(merits, np.array(labels)), merits, count)
    assert len(kept) == count
    for label in set(labels):
        ranked = sorted(merits[np.equal(labels, label)], reverse=True)
        mine = kept.images[np.flatnonzero(kept.labels == label)]
        assert set(mine) == set(ranked[: len(mine)])
        assert abs(len(mine) - len(ranked) * count / len(labels)) <= 2


def test_copies_are_found_with_their_originals():
    train, _ = helpers.blobs(60)
    samples = np.concatenate([train[[7, 3]] + 1, helpers.blobs(6, seed=1)[0]])
    found = Neighbours.of(Pool.of(samples), Pool.of(train))
    gaps = np.sqrt(np.square(samples[:, None] / 255 - train / 255).mean((2, 3, 4)))
    np.testing.assert_equal(found.rows, gaps.argmin(1))
    np.testing.assert_allclose(found.distances, gaps.min(1), atol=1e-6)
    assert found.copied_share == 2 / 8


def test_arc_is_the_area_above_a_half():
    assert Discrimination([0, 0.1, 0.3], [1, 0.75, 0.2], None).arc == pytest.approx(0.0375 + 0.025)


def test_shards_in_class_order_stream_mixed_and_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "IN_MEMORY_BYTES", 1000)
    shape, planned = (32, 32, 3), shards.plan(tmp_path / "set", 30_000, (32, 32, 3))
    shards.announce(planned, None, Seen.nothing())
    for label, shard in enumerate(planned):
        shard.write(
            Pool(np.full((shard.size, *shape), label, np.uint8), np.full(shard.size, label))
        )
    tracemalloc.start()
    stream = mix(helpers.blobs(30, shape=shape), tmp_path / "set", real_share=0.3)
    batches = list(stream.dataset(lambda: 0, 3, 100).as_numpy_iterator())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6  # A ninth of the set.
    for batch in batches:
        generated = batch["source"] == 1
        assert generated.sum() == 70
        assert np.bincount(batch["label"][generated]).min() > 10
        np.testing.assert_equal(batch["image"][generated, 0, 0, 0], batch["label"][generated])


def test_generating_resumes_grows_and_feeds_training(command, monkeypatch):
    monkeypatch.setattr(shards, "_MOST_IMAGES", 12)
    command(*GENERATE, "--count=30", "--workdir=g")
    first = load("g/samples").train
    pixels = first.pixels()
    assert np.bincount(first.labels).tolist() == [10, 10, 10]
    assert "Samples" in Path("g/report.html").read_text()

    next(Path("g/samples").glob("from_*12_of_12.npz")).unlink()
    train = ["train", *SMALL, "--data=data.npz", "--proxy=g/samples"]
    assert "Repeat the `generate`" in command(*train, "--workdir=t", status=2)
    assert "after 1 of 4 shards" in command(*GENERATE, "--count=48", "--workdir=g")
    np.testing.assert_equal(load("g").train.pixels()[:24], pixels[:24])

    command(*train, "--gin_param=Experiment.proxy_test_examples=9", "--workdir=t")
    assert results("t")["proxy_test"]["examples"] == 9

    again = ["generate", "--data=data.npz", "--model=g", "--gin_param=Sampler.steps=2"]
    command(*again, "--count=12", "--workdir=h")
    np.testing.assert_equal(load("h").train.pixels(), pixels[:12])


def test_samples_of_some_classes_feed_a_run_on_those_classes(command):
    some = "--gin_param=Experiment.only_classes=(2, 0)"
    command(*GENERATE, some, "--count=6", "--workdir=g")
    flags = [*SMALL, some, "--data=data.npz", "--proxy=g/samples", "--workdir=t"]
    real, proxy = jobs.plan_training(main.parse("train", flags))[0].stages[0]._source.pools
    assert proxy.classes == real.classes == ("2", "0")
    assert np.bincount(proxy.labels).tolist() == [3, 3]


def test_the_generator_never_sees_held_out_images(command):
    command(*GENERATE, "--count=6", "--workdir=a")
    splits, data = load("data.npz").completed(), dict(np.load("data.npz"))
    held = ~np.isin(Pool.of(data["image"]).fingerprints(), splits.train.fingerprints())
    data["image"][held] = 255 - data["image"][held]
    np.savez("data.npz", **data)
    command(*GENERATE, "--count=6", "--workdir=b")
    np.testing.assert_equal(load("a").train.pixels(), load("b").train.pixels())


def test_a_proxy_that_leaks_or_does_not_fit_is_refused(command):
    images, labels = helpers.blobs(30, seed=1)
    np.savez("other.npz", image=images, label=labels)
    np.savez("small.npz", image=images[:, :4], label=labels)
    np.savez("classes.npz", image=images, label=labels + 1)
    command(*GENERATE, "--test_data=other.npz", "--count=6", "--workdir=g")
    command("generate", "--data=data.npz", "--proxy=g", "--workdir=passed_on")
    command("generate", "--data=data.npz", "--proxy=other.npz", "--workdir=cut")
    (shard,) = Path("cut/samples").glob("*.npz")
    shard.write_bytes(shard.read_bytes()[:-200])
    for proxy, cause in {
        "g/samples": "100% of this run's test images",
        "passed_on": "100% of this run's test images",
        "data.npz": "100% of this run's validation images",
        "small.npz": "images of shape (4, 8, 3)",
        "classes.npz": "a label 3",
        "cut": f"{shard.name} is truncated",
    }.items():
        train = ["train", *SMALL, "--data=data.npz", f"--proxy={proxy}", "--workdir=t"]
        assert cause in command(*train, status=2)
    assert not Path("t").exists()


def test_outside_samples_are_labelled_and_the_most_confident_kept(command):
    model = helpers.linear(3, helpers.SHAPE)
    patterns = helpers.blobs(3)[0].reshape(3, -1).T / 255 - 0.5
    model.set_weights([patterns, -patterns.sum(0) / 2])
    model.save("judge.keras")
    images = np.random.default_rng(0).integers(0, 256, (80, *helpers.SHAPE), np.uint8)
    np.savez("outside.npz", image=images)
    outside = ["generate", "--data=data.npz", "--proxy=outside.npz", "--workdir=o"]
    assert "Add --label_with" in command(*outside, status=2)
    command(*outside, "--label_with=judge.keras", "--keep=0.25")
    kept = load("o").train
    everything, chosen = (
        helpers.softmax(model(x / 255).numpy().astype(float)) for x in (images, kept.pixels())
    )
    assert len(kept) == 20
    np.testing.assert_equal(kept.labels, chosen.argmax(1))
    for label in range(3):
        mine = np.sort(chosen[kept.labels == label, label])
        best = np.sort(everything[everything.argmax(1) == label, label])[-len(mine) :]
        np.testing.assert_allclose(1 - mine, 1 - best, rtol=1e-3)


def test_rank_prefers_fresh_images_and_its_scores_select_them(command):
    images, labels = helpers.blobs(600)
    np.savez("data.npz", image=images, label=labels)
    fresh = helpers.blobs(600, seed=1)[0]
    np.savez("fresh.npz", image=fresh, label=labels)
    np.savez("dark.npz", image=np.concatenate([fresh[:450] // 3, fresh[450:]]), label=labels)
    helpers.convnet().save("model.keras")
    proxies = ["--proxy=dark.npz", "--proxy=data.npz", "--proxy=fresh.npz"]
    quick = ["--gin_param=Judging.steps=40", "--epsilon=0.3", "--save_scores"]
    command("rank", "--data=data.npz", *proxies, *quick, "--model=model.keras", "--workdir=r")
    found = results("r")
    best, dark, copies = found["proxies"]
    assert [best["name"], dark["name"], copies["name"]] == ["fresh.npz", "dark.npz", "data.npz"]
    assert best["cwd"] == pytest.approx(found["cwd_floor"], rel=0.03)
    assert dark["cwd"] > 1.5 * best["cwd"]
    assert dark["arc"] > 5 * best["arc"]
    assert abs(dark["robustness"]["mean"] - found["robustness"]["mean"]) <= dark["bound"]

    select = ["--proxy=dark.npz", "--scores=r/scores_dark.npz.npy", "--keep=0.2"]
    command("generate", "--data=data.npz", *select, "--workdir=s")
    assert load("s").train.pixels().mean((1, 2, 3)).min() > 100
