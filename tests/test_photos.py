"""Image files as people save them, in folders as people keep them."""

import io
import shutil
import unicodedata

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tf_robust import InputError, load
from tf_robust.data import decode
from tf_robust.serving import decode as served

from . import helpers

IMAGES, LABELS = helpers.blobs(30)
_DOWN, _ACROSS = np.mgrid[:16, :24]
PICTURE = np.stack([_DOWN * 12, _ACROSS * 9, 200 - _DOWN * 3 - _ACROSS * 3], -1).astype(np.uint8)
GREY = np.repeat(PICTURE[..., 1:2], 3, -1)
UNDO_ORIENTATION = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 2, 6, 4)), strict=True))


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def rotated(orientation, kind, endian=">", **options):
    exif = Image.Exif()
    exif.endian, exif[0x010F], exif[0x0112] = endian, "maker", orientation
    return encoded(
        Image.fromarray(PICTURE).transpose(UNDO_ORIENTATION[orientation]),
        kind,
        exif=exif.tobytes(),
        **options,
    )


def half_clear():
    alpha = np.where(_ACROSS < 12, 255, 0).astype(np.uint8)
    return Image.fromarray(np.dstack([PICTURE, alpha])), np.where(alpha[..., None], PICTURE, 255)


JPEG = {"quality": 100, "subsampling": 0}
PALETTE = Image.fromarray(_ACROSS.astype(np.uint8))
PALETTE.putpalette(GREY[0].tobytes())
VARIANTS = {
    "png": (encoded(Image.fromarray(PICTURE), "PNG"), PICTURE),
    "bmp": (encoded(Image.fromarray(PICTURE), "BMP"), PICTURE),
    "webp": (encoded(Image.fromarray(PICTURE), "WEBP", lossless=True), PICTURE),
    "grey": (encoded(Image.fromarray(GREY[..., 0]), "JPEG", **JPEG), GREY),
    "16-bit": (encoded(Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), "PNG"), GREY),
    "palette": (encoded(PALETTE, "PNG"), GREY),
    "alpha": (encoded(half_clear()[0], "PNG"), half_clear()[1]),
    "webp alpha": (encoded(half_clear()[0], "WEBP", lossless=True), half_clear()[1]),
    "cmyk": (encoded(Image.fromarray(PICTURE).convert("CMYK"), "JPEG", **JPEG), PICTURE),
    **{f"exif {n}": (rotated(n, "JPEG", "<>"[n % 2], **JPEG), PICTURE) for n in UNDO_ORIENTATION},
    "png exif": (rotated(6, "PNG"), PICTURE),
    "webp exif": (rotated(8, "WEBP", lossless=True), PICTURE),
    "tiff": (encoded(Image.fromarray(PICTURE), "TIFF"), PICTURE),
    "gif": (encoded(PALETTE, "GIF"), GREY),
    "palette bmp": (encoded(PALETTE, "BMP"), GREY),
}
NOT_SERVED = ("tiff", "gif", "palette bmp")


@pytest.fixture(scope="module")
def in_graph():
    return tf.function(served.decode, [tf.TensorSpec((), tf.string)], autograph=False)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_way_of_saving_gives_the_same_picture_and_serving_agrees_or_rejects(
    name, tmp_path, in_graph
):
    content, expected = VARIANTS[name]
    (path := tmp_path / "misnamed.JPG").write_bytes(content)
    np.testing.assert_allclose(decode.decode(path).astype(int), expected, atol=3)
    assert decode.stored_shape(path)[:2] == (16, 24)
    if name in NOT_SERVED:
        with pytest.raises(tf.errors.InvalidArgumentError, match="Send JPEG"):
            in_graph(content)
    else:
        np.testing.assert_allclose(
            in_graph(content).numpy().astype(int), decode.decode(path), atol=1
        )


def test_an_enormous_image_is_refused_from_its_header(tmp_path, in_graph):
    (path := tmp_path / "big.png").write_bytes(encoded(Image.new("1", (9000, 9000)), "PNG"))
    with pytest.raises(InputError, match="64,000,000 pixels"):
        decode.decode(path)
    with pytest.raises(tf.errors.InvalidArgumentError, match="64,000,000 pixels"):
        in_graph(path.read_bytes())


def test_litter_is_ignored_and_names_survive(tmp_path):
    folder = helpers.write_folders(
        tmp_path / "d", IMAGES, LABELS, ["Bär", unicodedata.normalize("NFD", "é"), "猫"]
    )
    for name in (".DS_Store", "README.md", "猫/._0.png", "猫/Thumbs.db", "__MACOSX/猫/x.png"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"litter")
    pool = load(folder).train
    assert pool.classes == ("Bär", "é", "猫")
    assert pool.only([1, 0]).spellings == ("e\u0301", "Bär")
    found = {
        image.tobytes(): label
        for image, label in zip(pool.images[np.arange(30)], pool.labels, strict=True)
    }
    assert found == {image.tobytes(): label for image, label in zip(IMAGES, LABELS, strict=True)}


def test_unreadable_files_are_all_named(tmp_path):
    folder = helpers.write_folders(tmp_path / "d", IMAGES, LABELS, "abc")
    (folder / "a" / "cut.jpg").write_bytes(VARIANTS["exif 3"][0][:-150])
    (folder / "b" / "empty.png").touch()
    with pytest.raises(InputError, match=r"(?s)2 of 32 files.*cut\.jpg.*empty\.png"):
        load(folder, helpers.SHAPE)


def test_files_are_decoded_once_until_they_change(tmp_path, monkeypatch):
    folder = helpers.write_folders(tmp_path / "d", IMAGES, LABELS, "abc")
    digest = load(folder).train.digest()
    with monkeypatch.context() as patch:
        patch.setattr(decode, "decode", None)
        assert load(folder).train.digest() == digest
    Image.fromarray(255 - IMAGES[0]).save(folder / "a" / "0.png")
    assert load(folder).train.digest() != digest


def test_a_split_that_lacks_a_class_shifts_no_label(tmp_path):
    helpers.write_folders(tmp_path / "d" / "Train", IMAGES, LABELS, ["1", "2", "10"])
    helpers.write_folders(tmp_path / "d" / "val", IMAGES[:2], [0, 1], ["1", "10"])
    splits = load(tmp_path / "d")
    assert splits.train.classes == ("1", "2", "10")
    assert sorted(splits.validation.labels) == [0, 2]
    alone = load(tmp_path / "d" / "val").train
    assert sorted(alone.aligned(3, ["1", "2", "10"]).labels) == [0, 2]
    assert sorted(alone.aligned(11, None).labels) == [1, 10]
    with pytest.raises(InputError, match="does not know the classes"):
        alone.aligned(2, ["1", "2"])


def test_copies_of_a_file_stay_on_one_side_of_a_split(tmp_path):
    folder = helpers.write_folders(tmp_path / "d", IMAGES, LABELS, "abc")
    for path in list(folder.rglob("*.png")):
        shutil.copy(path, path.with_name(f"copy {path.name}"))
    splits = load(folder).completed()
    train, validation, test = (set(p.keys) for p in (splits.train, splits.validation, splits.test))
    assert len(train) + len(validation) + len(test) == 30


def test_ambiguous_folders_are_refused(tmp_path):
    for domain in ("photo", "sketch"):
        helpers.write_folders(tmp_path / "d" / domain, IMAGES, LABELS, "abc")
    with pytest.raises(InputError, match="unclear which"):
        load(tmp_path / "d")
    Image.fromarray(IMAGES[0]).save(tmp_path / "d" / "photo" / "stray.png")
    with pytest.raises(InputError, match=r"stray\.png"):
        load(tmp_path / "d" / "photo")
