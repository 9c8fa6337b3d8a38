"""Image files as people save them, in folders as people keep them."""

import io
import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tf_robust import InputError, load
from tf_robust.data import decode, folders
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


def png(samples, depth, kind, **chunks):
    """A PNG put together by hand, since Pillow writes few of the kinds."""
    bits = np.unpackbits(samples.astype(">u2")[..., None].view(np.uint8), -1)[..., -depth:]
    rows = np.packbits(bits.reshape(len(samples), -1), -1)
    header = struct.pack(">IIBB3x", *samples.shape[1::-1], depth, kind)
    pixels = zlib.compress(np.pad(rows, [(0, 0), (1, 0)]).tobytes())
    parts = {"IHDR": header, **chunks, "IDAT": pixels, "IEND": b""}
    named = [name.encode() + content for name, content in parts.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part))
        for part in named
    )


def bmp(rgba, masks):
    header = struct.pack("<IiiHHI20x4I52x", 108, 24, -16, 1, 32, 3, *masks)
    pixels = sum(rgba[..., c].astype("<u4") * (mask // 255) for c, mask in enumerate(masks))
    return b"BM" + struct.pack("<I4xI", 122 + pixels.nbytes, 122) + header + pixels.tobytes()


LEVELS = _ACROSS[..., None] % 4
DEEP = PICTURE.astype(np.uint16) * 257
CLEAR = np.asarray(half_clear()[0])
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="3"/></x:xmpmeta>'
FAR_EXIF = b"Exif\0\0MM\0*" + struct.pack(">I20000xHHHII4x", 20008, 1, 0x0112, 4, 1, 3)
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
    "1-bit": (png(LEVELS % 2, 1, 0), np.repeat(LEVELS % 2 * 255, 3, -1)),
    "2-bit": (png(LEVELS, 2, 0), np.repeat(LEVELS * 85, 3, -1)),
    "4-bit palette": (png(LEVELS, 4, 3, PLTE=PICTURE[0, :4].tobytes()), PICTURE[0, _ACROSS % 4]),
    "clear palette": (
        png(LEVELS % 2, 1, 3, PLTE=bytes(6), tRNS=b"\x01\xff"),
        np.repeat(254 - LEVELS % 2 * 254, 3, -1),
    ),
    "48-bit": (png(DEEP, 16, 2), PICTURE),
    "clear 16-bit": (png(DEEP[..., 1:2], 16, 0, tRNS=bytes(2)), np.where(GREY, GREY, 255)),
    "bmp alpha": (bmp(CLEAR, (0xFF0000, 0xFF00, 0xFF, 0xFF000000)), half_clear()[1]),
    "bmp padded": (bmp(CLEAR, (0xFF0000, 0xFF00, 0xFF, 0)), PICTURE),
    "bmp reversed": (bmp(CLEAR, (0xFF, 0xFF00, 0xFF0000, 0xFF000000)), half_clear()[1]),
    "xmp": (encoded(Image.fromarray(PICTURE), "JPEG", xmp=XMP, **JPEG), PICTURE),
    "far exif": (
        encoded(Image.fromarray(PICTURE[::-1, ::-1]), "JPEG", exif=FAR_EXIF, **JPEG),
        PICTURE,
    ),
    "damaged exif": (encoded(Image.fromarray(PICTURE), "PNG", exif=b"Exif\0\0MM\0*\xff"), PICTURE),
    "tiff": (encoded(Image.fromarray(PICTURE), "TIFF"), PICTURE),
    "gif": (encoded(PALETTE, "GIF"), GREY),
    "palette bmp": (encoded(PALETTE, "BMP"), GREY),
}
NOT_SERVED = ("tiff", "gif", "palette bmp", "bmp reversed")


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


def test_an_rgba_model_gets_the_files_alpha_or_an_opaque_one(tmp_path):
    in_graph = tf.function(
        lambda file: served.decode(file, 4), [tf.TensorSpec((), tf.string)], autograph=False
    )
    opaque = np.dstack([PICTURE, np.full((16, 24), 255)])
    for name, expected in {"alpha": CLEAR, "bmp alpha": CLEAR, "webp": opaque}.items():
        (tmp_path / "file").write_bytes(VARIANTS[name][0])
        np.testing.assert_equal(folders.reader((16, 24, 4))(tmp_path / "file"), expected)
        np.testing.assert_equal(in_graph(VARIANTS[name][0]).numpy(), expected)
    np.testing.assert_equal(load(PICTURE[None], (16, 24, 4)).train.pixels()[0], opaque)
    np.testing.assert_equal(load(CLEAR[None], (16, 24, 3)).train.pixels()[0], half_clear()[1])


@pytest.mark.parametrize(("channels", "kind"), [(1, 0), (3, 2)])
def test_ten_bits_in_a_16_bit_file_are_refused_with_the_remedy(tmp_path, in_graph, channels, kind):
    (path := tmp_path / "scan.png").write_bytes(png(DEEP[..., :channels] // 64, 16, kind))
    with pytest.raises(InputError, match="64 for 10 bits"):
        decode.decode(path)
    with pytest.raises(tf.errors.InvalidArgumentError, match="64 for 10 bits"):
        in_graph(path.read_bytes())
    assert decode.decode(path, version=1).max() == 3


def test_a_tiff_that_declares_12_bits_is_scaled_by_4095(tmp_path):
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    content = b"II*\0\x0c\0\0\0\xff\xf4\0\0" + struct.pack("<H", len(tags)) + entries + bytes(4)
    (tmp_path / "scan.tif").write_bytes(content)
    assert decode.decode(tmp_path / "scan.tif")[0, :, 0].tolist() == [255, 64]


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


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-50], lambda b: b"", lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]]
)
def test_a_damaged_cache_entry_is_made_again(tmp_path, damage):
    folder = helpers.write_folders(tmp_path / "d", IMAGES, LABELS, "abc")
    digest = load(folder).train.digest()
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert load(folder).train.digest() == digest


def test_a_downloads_top_folder_is_entered_or_named(tmp_path):
    helpers.write_folders(tmp_path / "d" / "Dataset", IMAGES, LABELS, "abc")
    (tmp_path / "d" / "Dataset" / "class_labels.txt").write_text("a\nb\nc\n")
    assert load(tmp_path / "d").train.classes == ("a", "b", "c")
    helpers.write_folders(tmp_path / "d", IMAGES[:3], [0] * 3, ["Examples"])
    with pytest.raises(InputError, match="Dataset has nearly all"):
        load(tmp_path / "d")
    for name in ("seg_train", "seg_test"):
        helpers.write_folders(tmp_path / "e" / name / name, IMAGES, LABELS, "abc")
    with pytest.raises(InputError, match="look like splits"):
        load(tmp_path / "e")


def test_for_testing_reads_no_other_split(tmp_path):
    helpers.write_folders(tmp_path / "d" / "train", IMAGES, LABELS, "abc")
    helpers.write_folders(tmp_path / "d" / "test", IMAGES[:2], [0, 1], "ac")
    (tmp_path / "d" / "train" / "a" / "broken.png").touch()
    pool = load(tmp_path / "d", for_testing=True).for_testing()
    assert (pool.classes, sorted(pool.labels)) == (("a", "b", "c"), [0, 2])


def test_check_fails_what_training_refuses(tmp_path, command):
    helpers.write_folders(tmp_path / "one", IMAGES, LABELS * 0, "a")
    assert "imply 1 classes" in command("check", f"--data={tmp_path / 'one'}", status=2)
    helpers.write_folders(tmp_path / "few", IMAGES[:3], LABELS[:3], "abc")
    assert "too few" in command("check", f"--data={tmp_path / 'few'}", status=2)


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
