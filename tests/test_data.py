import bz2
import gzip
import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import scipy.io
import tensorflow_datasets as tfds
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tf_robust import InputError, load, mix
from tf_robust.data import Pool, Splits, Stream, storage

from . import helpers

IMAGES, LABELS = helpers.blobs(30)


def pixels(pool):
    return pool.images[np.arange(len(pool))]


@pytest.mark.parametrize(
    "labels",
    [LABELS[:, None], np.eye(3)[LABELS], LABELS.astype(float), np.array(["1", "2", "10"])[LABELS]],
)
def test_labels_in_any_usual_form(labels):
    np.testing.assert_equal(Pool.of(IMAGES, labels).labels, LABELS)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES.transpose(0, 3, 1, 2), LABELS, "channels first"),
        (IMAGES * np.nan, LABELS, "NaN"),
        (IMAGES, LABELS - 1, "-1 in row 0"),
        (IMAGES, LABELS + 0.5, "whole numbers"),
        (IMAGES, LABELS[1:], "needs 30"),
    ],
)
def test_bad_arrays_are_named(images, labels, message):
    with pytest.raises(InputError, match=message):
        Pool.of(images, labels)


@given(st.lists(st.integers(3, 60), min_size=2, max_size=5))
def test_splits_are_disjoint_and_validation_does_not_depend_on_the_test_set(counts):
    labels = np.repeat(np.arange(len(counts)), counts)
    numbered = np.arange(len(labels), dtype="<u2").view(np.uint8).reshape(-1, 1, 2, 1)
    pool = Pool.of(numbered, labels)

    def numbers(part):
        return pixels(part).ravel().view("<u2")

    splits = Splits(pool).completed()
    parts = [numbers(part) for part in (splits.train, splits.validation, splits.test)]
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    assert all(set(labels[part]) == set(labels) for part in parts)
    with_test = Splits(pool, test=Pool.of(255 - numbered, labels)).completed()
    np.testing.assert_equal(numbers(with_test.validation), parts[1])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("budget", [0, 1 << 20])
def test_npz_files_in_memory_or_on_disk(tmp_path, monkeypatch, save, budget):
    monkeypatch.setattr(storage, "IN_MEMORY_BYTES", budget)
    save(tmp_path / "a.npz", label=LABELS, image=IMAGES)
    pool = load(tmp_path / "a.npz").train
    assert isinstance(pool.images, np.ndarray) == bool(budget)
    np.testing.assert_equal(pixels(pool), IMAGES)


def test_pickled_truncated_and_misnamed_npz_files_are_refused(tmp_path):
    np.savez(tmp_path / "pickle.npz", image=IMAGES, label=LABELS.astype(object))
    np.savez(tmp_path / "keys.npz", pictures=IMAGES)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "keys.npz").read_bytes()[:500])
    for name, message in {
        "pickle": "allow_pickle",
        "keys": "pictures",
        "cut": "truncated",
        "none": "not exist",
    }.items():
        with pytest.raises(InputError, match=message):
            load(tmp_path / f"{name}.npz")


@pytest.mark.parametrize("liar", ["image", "label"])
def test_a_header_that_promises_too_much_is_refused(tmp_path, liar):
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**12, 28, 28)}
    np.lib.format.write_array_header_1_0(lie := io.BytesIO(), header)
    np.savez(tmp_path / "a.npz", **({"image": IMAGES} if liar == "label" else {}))
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr(f"{liar}.npy", lie.getvalue())
    with pytest.raises(InputError, match=r"a\.npz .* header promises"):
        load(tmp_path / "a.npz")


def test_idx_files_packed_or_not(tmp_path):
    grey = IMAGES[..., 0]
    (folder := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    images = struct.pack(">4I", 2051, *grey.shape) + grey.tobytes()
    labels = struct.pack(">2I", 2049, 30) + bytes(LABELS.tolist())
    for name, content in {"images-idx3-ubyte": images, "labels-idx1-ubyte": labels}.items():
        (folder / f"train-{name}").write_bytes(content)
        for split in ("train", "t10k"):
            (folder / f"{split}-{name}.gz").write_bytes(gzip.compress(content))
    splits = load(folder.parent)
    for pool in (splits.train, splits.test):
        np.testing.assert_equal((pixels(pool)[..., 0], pool.labels), (grey, LABELS))
    (folder / "train-images-idx3-ubyte").write_bytes(images[:-1])
    with pytest.raises(InputError, match="truncated"):
        load(folder / "train-images-idx3-ubyte")


def test_the_papers_layouts(tmp_path):
    scipy.io.savemat(
        tmp_path / "svhn.mat",
        {"X": np.moveaxis(IMAGES, 0, -1), "y": np.where(LABELS, LABELS, 10)[:, None]},
    )
    IMAGES.tofile(tmp_path / "ddpm_images.bin")
    np.save(tmp_path / "ddpm_labels.npy", LABELS)
    (tmp_path / "parts").mkdir()
    for number, rows in {2: slice(10), 10: slice(10, None)}.items():
        np.savez(tmp_path / "parts" / f"part{number}.npz", X=IMAGES[rows], Y=LABELS[rows])
    for name in ("svhn.mat", "ddpm_images.bin", "parts"):
        pool = load(tmp_path / name).train
        np.testing.assert_equal((pixels(pool), pool.labels), (IMAGES, LABELS))

    (tmp_path / "usps.t.bz2").write_bytes(bz2.compress(b"10 1:-1 256:1 \n1 17:1\n"))
    usps = load(tmp_path / "usps.t.bz2").train
    assert usps.labels.tolist() == [9, 0]
    assert pixels(usps)[[0, 0, 0, 1], [0, 15, 5, 1], [0, 15, 5, 0], 0].tolist() == [
        0,
        255,
        128,
        255,
    ]

    (folder := tmp_path / "mnist_m" / "mnist_m_test").mkdir(parents=True)
    Image.fromarray(IMAGES[0]).save(folder / "0.png")
    (folder.parent / "mnist_m_test_labels.txt").write_bytes(b"\xef\xbb\xbf0.png 7\r\n\r\n")
    assert load(folder.parent).for_testing().aligned(10, None).labels.tolist() == [7]


class Blobs(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names="zyx")}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, _):
        return {"train": self._generate_examples(20), "test": self._generate_examples(6)}

    def _generate_examples(self, count):
        for index in range(count):
            yield index, {"image": IMAGES[index], "label": LABELS[index]}


class SecretBlobs(Blobs):
    """Its class names are indices, and its test labels are withheld."""

    def _info(self):
        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(num_classes=3),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        secret = ((key, {**item, "label": -1}) for key, item in self._generate_examples(4))
        train = self._generate_examples(20)
        return {"train": train, "validation": self._generate_examples(7), "test": secret}


class UnreachableBlobs(Blobs):
    def _split_generators(self, _):
        raise RuntimeError("the server is gone")


@pytest.fixture
def local_tfds(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)


def test_tfds_with_index_names_and_secret_test_labels_on_disk(local_tfds, monkeypatch):
    monkeypatch.setattr(storage, "IN_MEMORY_BYTES", 0)
    splits = load("secret_blobs", helpers.SHAPE)
    assert (len(splits.train), splits.validation, len(splits.test)) == (20, None, 7)
    test = load("secret_blobs", helpers.SHAPE, for_testing=True).for_testing().aligned(3, "zyx")
    assert isinstance(test.images, storage.FileRows)
    found = zip(map(bytes, pixels(test)), test.labels, strict=True)
    assert set(found) == set(zip(map(bytes, IMAGES[:7]), LABELS[:7], strict=True))
    with pytest.raises(InputError, match=r"could not download.*the server is gone"):
        load("unreachable_blobs")


def test_tfds_names(local_tfds):
    splits = load("blobs", helpers.SHAPE)
    assert (len(splits.train), splits.train.classes) == (20, ("z", "y", "x"))
    found = zip(map(bytes, pixels(splits.test)), splits.test.labels, strict=True)
    assert set(found) == set(zip(map(bytes, IMAGES[:6]), LABELS[:6], strict=True))


def test_the_demo_digits():
    splits = load("demo")
    assert np.bincount(splits.train.labels).tolist() == [400] * 10
    assert np.bincount(splits.test.labels).tolist() == [100] * 10
    assert splits.completed().test.digest() == splits.test.digest()


def test_a_stream_shows_each_image_once_a_pass_in_a_new_order():
    stream = Stream([Pool(np.arange(10, dtype=np.uint8).reshape(-1, 1, 1, 1))])
    seen = np.concatenate([b["image"] for b in stream.dataset(lambda: 0, 5, 4)]).reshape(2, 10)
    assert np.sort(seen).tolist() == [list(range(10))] * 2
    assert seen[0].tolist() != seen[1].tolist()


def test_a_large_sorted_proxy_streams_mixed_in_bounded_memory(tmp_path):
    labels = np.repeat(np.arange(3), 100_000)
    np.save(tmp_path / "labels.npy", labels)
    with (tmp_path / "images.bin").open("wb") as file:
        file.truncate(len(labels) * 3072)
    tracemalloc.start()
    stream = mix(helpers.blobs(30, shape=(32, 32, 3)), tmp_path / "images.bin", real_share=0.3)
    batches = list(stream.dataset(lambda: 0, 3, 100, replicas=2).as_numpy_iterator())
    assert tracemalloc.get_traced_memory()[1] < 50e6
    tracemalloc.stop()
    for batch in batches:
        assert batch["source"].reshape(2, 50).sum(1).tolist() == [35, 35]
        assert set(batch["label"][batch["source"] == 1]) == {0, 1, 2}


@pytest.mark.parametrize(
    ("proxy", "message"),
    [
        ((IMAGES[:, :4], LABELS), "shape"),
        ((IMAGES, LABELS + 1), "label 3"),
        ((IMAGES, LABELS % 2), "no images of the classes"),
    ],
)
def test_a_proxy_that_does_not_match_is_refused(proxy, message):
    with pytest.raises(InputError, match=message):
        mix((IMAGES, LABELS), proxy)
