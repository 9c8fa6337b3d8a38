"""Settling the pixels and the class order of models whose true conventions are known."""

import unicodedata

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
from keras import layers

from tf_robust import InputError, evaluate, export, load, models
from tf_robust.data import Pool
from tf_robust.network import OpenedModel, class_names, evidence, scaling, stored

from . import helpers

SHAPE = (2, 2, 3)
TRUE_SCALINGS = {
    "0-1": lambda x: x,
    "0-255": lambda x: 255 * x,
    "signed": lambda x: 2 * x - 1,
    "imagenet": lambda x: (x - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
    "caffe": lambda x: 255 * x[..., ::-1] - [103.939, 116.779, 123.68],
    "bgr": lambda x: x[..., ::-1],
    "bgr-0-255": lambda x: 255 * x[..., ::-1],
}


def dense(kernel, bias, *first):
    model = keras.Sequential(
        [keras.Input(SHAPE), *first, layers.Flatten(), layers.Dense(len(bias))]
    )
    model.layers[-1].set_weights([kernel, bias])
    return model


def nearest_mean(pixels="0-1", classes=8, count=160):
    """A model that names the nearest of some patterns, and images of those patterns."""
    random, labels = np.random.default_rng(0), np.arange(count) % classes
    means = random.uniform(0.05, 0.7, (classes, 1, 1, 3)) + random.normal(
        0, 0.02, (classes, *SHAPE)
    )
    images = (means[labels] + random.normal(0, 0.005, (count, *SHAPE))).clip(0, 1)
    scaled = TRUE_SCALINGS[pixels](means).reshape(classes, -1)
    sharpness = 1 / scaled.var()
    model = dense(scaled.T * sharpness, -(scaled**2).sum(1) / 2 * sharpness)
    return model, images.astype(np.float32), labels


def brightness(weight, *first):
    """Tells dark from light where the inputs of its dense layer, times `weight`, are in [0, 1]."""
    return dense(np.stack([np.zeros(12), np.full(12, weight)], 1), np.array([0, -6.0]), *first)


GREYS = np.uint8([np.full(SHAPE, level) for level in (20, 40, 215, 235)])


def answers(opened, images):
    return opened.classifier(SHAPE).logits_of(Pool.of(images)).argmax(1).tolist()


@pytest.mark.parametrize("pixels", TRUE_SCALINGS)
def test_the_pixels_are_measured(pixels):
    model, images, labels = nearest_mean(pixels)
    opened = OpenedModel.of(model).settled(Pool.of(images, labels))
    assert (opened.convention.pixels, opened.convention.pixels_from) == (pixels, "measured")
    assert answers(opened, images) == labels.tolist()
    assert opened.settled(Pool.of(images, labels[::-1])) is opened
    assert opened.classifier(SHAPE) is opened.classifier(SHAPE)


@pytest.mark.parametrize("applied", ["0-255", "caffe"])
def test_any_scaling_is_reached_through_another(applied):
    images = np.random.default_rng(0).random((3, *SHAPE), np.float32)
    for wanted, truth in TRUE_SCALINGS.items():
        through = models.SCALINGS[applied](scaling.rescaled(images, wanted, applied))
        np.testing.assert_allclose(through, truth(images), atol=1e-3)


def test_a_flag_wins_and_is_questioned():
    model, images, labels = nearest_mean("bgr")
    opened = OpenedModel.of(model, "0-1").settled(Pool.of(images, labels))
    assert opened.convention.to_dict()["pixels"] == "0-1"
    assert "100% with pixels='bgr'" in opened.convention.warnings[0]


def test_hazy_images_do_not_earn_a_scaling_that_clears_the_haze():
    model, images, labels = nearest_mean()
    with pytest.raises(InputError, match="may just make up for that"):
        evaluate(model, images / 2 + 0.5, labels)


def test_few_images_change_nothing():
    model, images, labels = nearest_mean("bgr")
    opened = OpenedModel.of(model).settled(Pool.of(images[:5], labels[:5]))
    assert (opened.pixels, opened.pixels_from) == ("0-1", "assumed")


def test_a_set_of_one_class_does_not_choose_the_scaling_that_always_names_it():
    dark_but_labelled_light = Pool.of(np.repeat(GREYS[:2], 100, 0), np.ones(200))
    assert OpenedModel.of(brightness(1)).settled(dark_but_labelled_light).pixels == "0-1"


def test_a_model_at_chance_is_stopped_unless_it_trains_or_a_flag_insists():
    model, images, _ = nearest_mean()
    opened = OpenedModel.of(model)
    for seed in range(20):
        pool = Pool.of(images, np.random.default_rng(seed).integers(0, 8, len(images)))
        assert opened.settled(pool, for_training=True).pixels == "0-1"
    with pytest.raises(InputError, match=r"no better than guessing.*caffe \d+%"):
        opened.settled(pool)
    assert "guessing" in OpenedModel.of(opened, "0-1").settled(pool).convention.warnings[0]


def test_an_untrained_model_trains_whatever_it_fits_by_accident():
    _, images, _ = nearest_mean()
    model = keras.Sequential([keras.Input(SHAPE), layers.Flatten(), layers.Dense(8)])
    for fitted in (np.argmax(model(images * 2 - 1), 1), (np.argmax(model(images), 1) + 1) % 8):
        assert (
            OpenedModel.of(model).settled(Pool.of(images, fitted), for_training=True).pixels
            == "0-1"
        )


@pytest.mark.parametrize(
    "names",
    [
        sorted(map(str, range(12))),
        sorted(map(str, range(1, 13))),
        [str(number) for number in range(1, 13)],
        ["ant", "Bee", "cat", "Dog"],
        ["apple", "donut", unicodedata.normalize("NFD", "éclair"), "flan"],
    ],
)
def test_the_usual_class_orders_are_found_and_served(names, tmp_path):
    model, images, labels = nearest_mean(classes=len(names), count=5 * len(names))
    folder = helpers.write_folders(tmp_path / "d", np.uint8(images * 255), labels, names)
    pool = load(folder).train
    opened = OpenedModel.of(model).settled(pool)
    assert list(opened.classes) == [unicodedata.normalize("NFC", name) for name in names]
    assert answers(opened, pool.floats()) == opened.aligned(pool).labels.tolist()


@pytest.mark.parametrize("for_training", [False, True])
def test_an_unknown_order_is_stopped_with_the_flag_that_mends_it(for_training):
    model, images, labels = nearest_mean("signed", classes=4)
    pool = Pool.of(images, np.array(list("adbc"))[labels])
    with pytest.raises(InputError, match="classes='a,d,b,c'"):
        OpenedModel.of(model).settled(pool, for_training=for_training)
    opened = OpenedModel.of(model, classes="a, d, b, c").settled(pool)
    assert (opened.pixels, opened.aligned(pool).labels.tolist()) == ("signed", labels.tolist())
    assert "another order" in OpenedModel.of(model, classes="a,b,c,d").settled(pool).warnings[0]


def test_export_never_attaches_names_that_get_every_image_wrong(tmp_path):
    names = np.array(["night", "night", "day", "day"])
    with pytest.raises(InputError, match="classes='night,day'"):
        export(brightness(1), tmp_path, images=(GREYS, names))
    served = tf.saved_model.load(
        export(brightness(1), tmp_path, images=(GREYS, names), classes=["night", "day"])
    )
    served_names = served.signatures["serving_default"](images=GREYS)["class_name"]
    assert served_names.numpy().astype(str).tolist() == names.tolist()


@pytest.mark.parametrize("kind", ["keras", "saved"])
@pytest.mark.parametrize(
    ("weight", "first", "pixels"),
    [
        (1, list, "0-1"),
        (1, lambda: [layers.Rescaling(1 / 255)], "0-255"),
        (255, lambda: [layers.Rescaling(1 / 255)], "0-1"),
        (1 / 255, list, "0-255"),
    ],
)
def test_without_labels_the_layers_and_outputs_tell_the_range(
    kind, weight, first, pixels, tmp_path
):
    model = brightness(weight, *first())
    if kind == "saved":
        model.export(tmp_path, verbose=False)
    opened = OpenedModel.of(tmp_path if kind == "saved" else model).settled(Pool.of(GREYS))
    assert (opened.pixels, answers(opened, GREYS)) == (pixels, [0, 0, 1, 1])
    assert f"pixels from {pixels.replace('-', ' to ')}" in str(opened.convention)


def test_a_model_that_subtracts_imagenets_mean_takes_0_to_255():
    images = keras.Input(SHAPE)
    model = keras.Model(
        images, brightness(0.01)(keras.applications.resnet.preprocess_input(images))
    )
    assert OpenedModel.of(model).settled(None).pixels == "0-255"


def test_what_tf_robust_saved_is_not_measured_again(tmp_path):
    model, images, labels = nearest_mean("signed", classes=3)
    stored.save(stored.Stored(model, SHAPE, list("abc")), tmp_path / "model.keras")
    opened = OpenedModel.of(tmp_path)
    assert opened.settled(Pool.of(images, labels)).convention.to_dict()["pixels_from"] == "saved"
    with pytest.raises(InputError, match="does not know the classes"):
        opened.settled(Pool.of(images, np.array(list("abd"))[labels]))


def test_a_labels_file_beside_the_model_names_its_classes(tmp_path):
    brightness(1).save(tmp_path / "any.keras")
    (labels := tmp_path / "labels.txt").write_text("\ufeff0 5 past dusk\r\n1 Day\r\n\r\n")
    opened = OpenedModel.of(tmp_path).settled(None)
    assert (opened.classes, opened.file) == (("5 past dusk", "Day"), tmp_path / "any.keras")
    assert "labels.txt" in str(opened.convention)
    assert evaluate(tmp_path, GREYS, ["0", "0", "1", "1"]).clean_accuracy == 1
    labels.write_text("a\nb\nc\n")
    assert "were not used" in OpenedModel.of(tmp_path).settled(None).convention.warnings[0]
    with pytest.raises(InputError, match=r"2 classes, but .*has 3 names"):
        OpenedModel.of(tmp_path, classes=labels).settled(None)


@pytest.mark.parametrize("given", ["missing.txt", "a,,b", ["only"]])
def test_bad_class_names_get_a_message(given):
    with pytest.raises(InputError, match="classes"):
        class_names.read(given)


def test_luck_is_the_exact_sign_test():
    hits, others = np.arange(40) < 30, np.arange(40) >= 12
    expected = scipy.stats.binomtest(12, 22, alternative="greater").pvalue
    assert evidence.luck(hits, others) == pytest.approx(expected)
