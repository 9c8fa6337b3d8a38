"""No image, copy of one or group is on both sides of a split."""

import dataclasses
import io

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tf_robust import InputError, Standard, load, mix
from tf_robust.data import Pool, Seen, Splits, conform, copies
from tf_robust.data.opening import DataSettings, open_splits
from tf_robust.data.splits import hold_out

from . import helpers


def scenes(count, seed=0):
    """Smooth random pictures, which survive JPEG and resizing as photographs do."""
    coarse = np.random.default_rng(seed).integers(0, 256, (count, 5, 5, 3), np.uint8)
    return np.stack([Image.fromarray(image).resize((32, 32)) for image in coarse])


def resaved(images):
    def again(image):
        Image.fromarray(image).resize((24, 24)).save(buffer := io.BytesIO(), "JPEG", quality=90)
        return Image.open(buffer).resize((32, 32))

    return np.stack([again(image) for image in images])


def rows_of(splits):
    return [pool.paths.astype(int) for pool in splits.pools().values()]


def numbered(images, labels, **fields):
    return dataclasses.replace(Pool.of(images, labels), paths=np.arange(len(images)), **fields)


SCENES, LABELS = scenes(300), np.arange(300) % 3


def test_exact_and_resaved_copies_stay_on_one_side_of_splits_of_the_usual_sizes():
    pool = numbered(np.concatenate([SCENES, SCENES, resaved(SCENES)]), np.tile(LABELS, 3))
    assert copies.families(pool).tolist() == list(range(300)) * 3
    parts = rows_of(Splits(pool).completed())
    assert [len(rows) for rows in parts] == [630, 90, 180]
    assert [len(set(rows % 300)) for rows in parts] == [210, 30, 60]
    assert [len(set(part.paths % 300)) for part in hold_out(pool, 90)] == [270, 30]


def test_a_few_copies_move_to_training_and_no_other_image_moves():
    old = rows_of(Splits(numbered(SCENES, LABELS)).completed(version=1))
    np.testing.assert_equal(rows_of(Splits(numbered(SCENES, LABELS)).completed()), old)
    images = SCENES.copy()
    images[old[2][0]] = resaved(SCENES[old[0][:1]])[0]
    new = rows_of(Splits(numbered(images, LABELS)).completed())
    np.testing.assert_equal(new[1:], [old[1], old[2][1:]])


def test_version_1_holds_out_what_it_always_did():
    images, labels = helpers.blobs(15)
    pool = numbered(np.tile(images, (2, 1, 1, 1)), np.sort(np.tile(labels, 2)))
    splits = open_splits(DataSettings(pool, examples=20), version=1)
    assert [rows.tolist() for rows in rows_of(splits)[1:]] == [[6, 12], [3, 8, 11, 17]]


@pytest.mark.parametrize("kind", ["one scene with noise", "strokes on white", "tints"])
def test_distinct_images_that_look_alike_are_not_joined(kind):
    random = np.random.default_rng(0)
    if kind == "one scene with noise":
        images = np.clip(SCENES[0] + random.integers(-6, 7, (100, 32, 32, 3)), 0, 255)
    elif kind == "tints":
        grey = SCENES[0, ..., :1]
        images = np.stack([grey * tint for tint in ([1, 0, 0], [0, 0.51, 0], [0.62, 0, 1])])
    else:
        images = np.full((100, 64, 64, 1), 255)
        for image, corners in zip(images, random.integers(0, 64, (100, 2, 2)), strict=True):
            for row, column in corners:
                image[row, column // 2 :] = image[: row // 2, column] = 0
    assert len(set(copies.families(Pool.of(images.astype(np.uint8))))) == len(images)


@given(st.integers(6, 40), st.booleans(), st.integers(0, 99))
def test_a_group_never_straddles_a_split(count, pure, seed):
    groups = np.random.default_rng(seed).permutation(300) % count
    labels = groups % 2 if pure else LABELS
    splits = Splits(numbered(SCENES, labels, groups=groups.astype(str))).completed()
    assert sum(len(set(groups[rows])) for rows in rows_of(splits)) == count
    assert set(splits.train.labels) == set(labels)


def test_supplied_images_that_are_training_images_are_left_out_and_counted():
    train = numbered(SCENES[:100], LABELS[:100], groups=np.arange(100).astype(str))
    images = np.concatenate([SCENES[:20], resaved(SCENES[20:30]), SCENES[100:110]])
    held = numbered(images, LABELS[:40], groups=np.array([""] * 39 + ["7"]))
    splits = Splits(train, held, held).completed()
    assert splits.left_out == 31
    np.testing.assert_equal(rows_of(splits)[1:], [np.arange(30, 39)] * 2)
    with pytest.raises(InputError, match="none is left"):
        open_splits(DataSettings((SCENES, LABELS), test_data=(SCENES[:50], LABELS[:50])))


def test_a_record_survives_saving_and_knows_other_shapes(tmp_path):
    assert Seen.load(tmp_path) is None
    Seen.of(Pool.of(SCENES[:100])).save(tmp_path / "run")
    assert {path.name for path in (tmp_path / "run").iterdir()} == set(Seen.FILES)
    expected = np.arange(300) < 100
    larger_and_grey = conform(Pool.of(SCENES), (48, 40, 1))
    np.testing.assert_equal(Seen.load(tmp_path / "run").contains(larger_and_grey), expected)
    (tmp_path / "run" / Seen.FILES[1]).unlink()  # Release 0.2.0 wrote the hashes alone.
    np.testing.assert_equal(Seen.load(tmp_path / "run").contains(Pool.of(SCENES)), expected)
    assert not Seen.nothing().contains(Pool.of(SCENES)).any()


def test_mix_keeps_held_out_images_out_of_the_proxy():
    real = Splits(Pool.of(SCENES[:30], LABELS[:30]), test=Pool.of(SCENES[30:60], LABELS[:30]))
    stray = np.concatenate([resaved(SCENES[30:33]), SCENES[60:90]])
    np.testing.assert_equal(mix(real, (stray, LABELS[:33])).pools[1].pixels(), SCENES[60:90])
    with pytest.raises(InputError, match=r"50% of this run's test images"):
        mix(real, (SCENES[45:90], LABELS[:45]))
    taught = dataclasses.replace(Pool.of(SCENES[60:], LABELS[60:]), seen=Seen.of(real.test.head(3)))
    with pytest.raises(InputError, match=r"10% of this run's test images"):
        mix(real, taught)


def test_data_in_memory_opens_as_its_file_does(tmp_path):
    np.savez(tmp_path / "a.npz", image=SCENES, label=LABELS)
    pair = (SCENES, LABELS)
    forms = [pair, tf.data.Dataset.from_tensor_slices(pair), Pool.of(*pair), load(pair)]
    digests = {
        open_splits(DataSettings(data, image_size=16)).test.digest()
        for data in (str(tmp_path / "a.npz"), *forms)
    }
    assert len(digests) == 1


def test_fit_validates_on_images_that_it_does_not_train_on():
    images = scenes(24)
    # The model takes its channels first, and always answers class 0.
    always = keras.layers.Dense(2, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((3, 32, 32)), keras.layers.Flatten(), always])
    always.bias.assign([5.0, 0.0])
    trainer = Standard(model)
    trainer.compile(keras.optimizers.SGD(0.0))
    validation = np.concatenate([images[:12], images[16:]]), np.repeat([0, 1], [12, 8])
    logs = trainer.fit(images[:16], np.zeros(16, int), validation_data=validation, verbose=0)
    assert logs.history["val_accuracy"] == [0]
    np.testing.assert_array_equal(trainer.predict(images[:2], verbose=0), [[5, 0], [5, 0]])
