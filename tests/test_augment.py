import keras
import numpy as np
import pytest
import scipy.ndimage
import tensorflow as tf
from PIL import Image, ImageEnhance, ImageOps

from tf_robust import augment
from tf_robust.augment import colour, geometry, operations
from tf_robust.ground.batch import Batch
from tf_robust.ground.rng import Rng

PIXELS = (np.random.default_rng(0).beta(2, 4, (24, 24, 3)) * 255).astype(np.uint8)
COPIES = tf.constant(np.repeat(PIXELS[None] / 255, 16, 0), tf.float32)
OURS = [
    "Affine",
    "AugMix",
    "AutoAugment",
    "Blotches",
    "ColorJitter",
    "Cutout",
    "Flip",
    "Grayscale",
    "RandomConv",
    "ResizedCrop",
    "Shift",
    "SimCLRViews",
]


@pytest.mark.parametrize("name", OURS)
def test_each_image_gets_its_own_draw_under_xla(name):
    step = getattr(augment, name)()
    images = tf.function(lambda x, seed: step(Batch(x), Rng(seed)).images, jit_compile=True)(
        COPIES, tf.constant(1)
    ).numpy()
    assert images.shape == COPIES.shape
    assert -1e-6 <= images.min() <= images.max() <= 1 + 1e-6
    assert len(np.unique(images.round(4), axis=0)) > (1 if name in ("Flip", "Grayscale") else 5)
    assert step(Batch(COPIES[:2, ..., :1]), Rng(0)).images.shape == (2, 24, 24, 1)


def test_a_shift_is_a_crop_of_the_padded_image():
    padded = np.pad(COPIES[0], [(1, 1), (1, 1), (0, 0)])
    crops = {padded[y : y + 24, x : x + 24].tobytes() for y in range(3) for x in range(3)}
    assert {
        image.tobytes()
        for image in augment.Shift(1).apply(tf.tile(COPIES, [8, 1, 1, 1]), Rng(0)).numpy()
    } == crops


def test_blotches_of_no_amount_only_fade_each_image_evenly():
    faded = augment.Blotches(amount=0, least_contrast=0.4).apply(COPIES, Rng(0)).numpy()
    kept = ((faded - 0.5) / (COPIES.numpy() - 0.5)).reshape(16, -1)
    np.testing.assert_allclose(kept.std(1), 0, atol=1e-4)
    assert 0.4 <= kept.min() < kept.max() <= 1


def test_warp_matches_scipy():
    expected = scipy.ndimage.rotate(COPIES[0], 20, reshape=False, order=1, mode="grid-constant")
    np.testing.assert_allclose(
        geometry.warp(COPIES[:1], angle=tf.constant([np.radians(20)], tf.float32))[0],
        expected,
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("autocontrast", ImageOps.autocontrast),
        ("equalize", ImageOps.equalize),
        ("invert", ImageOps.invert),
        ("posterize", lambda image: ImageOps.posterize(image, 4)),
        ("solarize", lambda image: ImageOps.solarize(image, 128)),
        *(
            (
                name,
                lambda image, name=name: getattr(ImageEnhance, name.title())(image).enhance(1.45),
            )
            for name in ("brightness", "color", "contrast", "sharpness")
        ),
    ],
)
def test_operations_match_pillow(name, reference):
    images = operations.apply_each(COPIES[:2], [name], tf.constant([0, -1]), tf.fill([2], 0.5), 0.0)
    np.testing.assert_allclose(images[0] * 255, reference(Image.fromarray(PIXELS)), atol=1.6)
    np.testing.assert_allclose(images[1], COPIES[1], atol=1e-6)


def test_each_image_gets_the_same_operation_with_and_without_xla():
    names = ["rotate", "equalize", "shift_y", "invert", "sharpness"]  # The last gets no image.

    def apply(images):
        return operations.apply_each(images, names, tf.range(16) % 5 - 1, tf.range(16.0) / 16, 0.5)

    compiled = tf.function(apply, jit_compile=True)(COPIES)
    np.testing.assert_allclose(tf.function(apply)(COPIES), compiled, atol=1e-5)


def test_turning_the_hue_matches_tensorflow():
    np.testing.assert_allclose(
        colour.turn_hue(COPIES[:1], [-0.3]), tf.image.adjust_hue(COPIES[:1], -0.3), atol=1e-5
    )


def test_dynacl_fades_from_full_strength():
    def change(progress):
        images = augment.SimCLRViews(decay_stages=20)(
            Batch(COPIES * 0 + [0.2, 0.5, 0.7], progress), Rng(0)
        ).images
        return np.abs(images - np.float32([0.2, 0.5, 0.7])).mean()

    assert change(0.99) < 0.1 * change(0.0)


def test_keras_layers_get_their_own_pixel_range_and_mix_the_targets():
    inverted = augment.Chain(keras.layers.RandomInvert((1, 1)))(Batch(COPIES), Rng(0)).images
    np.testing.assert_allclose(inverted, 1 - COPIES, atol=1e-6)
    labels = tf.range(16) % 2
    batch = Batch(
        COPIES * 0 + tf.cast(labels, tf.float32)[:, None, None, None],
        labels=labels,
        targets=tf.one_hot(labels, 2),
    )
    mixed = augment.Chain(keras.layers.MixUp(1.0))(batch, Rng(0))
    np.testing.assert_allclose(mixed.images[:, 0, 0, 0], mixed.targets[:, 1], atol=1e-6)
    assert 0 < np.mean(mixed.targets[:, 1] % 1 > 0) <= 1


def test_keras_cv_layers_work_where_it_imports():
    keras_cv = pytest.importorskip("keras_cv", exc_type=ImportError)
    solarized = augment.Chain(keras_cv.layers.Solarization(value_range=(0, 255)))(
        Batch(COPIES), Rng(0)
    )
    np.testing.assert_allclose(solarized.images, 1 - COPIES, atol=1e-5)


def test_each_source_has_its_own_augmentation():
    step = augment.BySource(real=augment.Grayscale(1.0), proxies=[[]])
    images = step(Batch(COPIES[:3], sources=tf.constant([0, 1, 2])), Rng(0)).images
    assert np.ptp(images[0], -1).max() == 0
    np.testing.assert_equal(images[1:].numpy(), COPIES[1:3].numpy())


@pytest.mark.parametrize(("paste", "blend"), [(1, 0), (0, 1), (0.3, 0.3)])
def test_a_mixed_target_is_the_share_of_pixels_that_each_class_has(paste, blend):
    labels = np.arange(400) % 2
    images = np.broadcast_to(labels[:, None, None, None], (400, 9, 14, 3)).astype("f4")
    batch = Batch(tf.constant(images), labels=labels, targets=tf.one_hot(labels, 2))
    mixed = augment.Mix(paste, blend)(batch, Rng(0))
    shares = mixed.images.numpy().mean((1, 2, 3))
    np.testing.assert_allclose(mixed.targets, np.stack([1 - shares, shares], 1), atol=1e-5)
    assert 0.35 < np.abs(shares - labels).max() <= 0.5
    assert (shares != labels).mean() == pytest.approx(paste + blend, abs=0.07)
    assert np.isin(mixed.images, (0, 1)).all() == (blend == 0)
