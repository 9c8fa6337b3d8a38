"""Decodes an image file inside the served graph, where Pillow cannot run.

It gives the pixels of `tf_robust.data.decode` for JPEG, PNG, WebP and BMP, and rejects the rest.
"""

from typing import Any

import tensorflow as tf

from tf_robust.data.convert import over_white
from tf_robust.data.decode import LEAST_SPAN, MAX_PIXELS, MOST_TAGS, TOO_FAINT

_ORIENTATION_TAG = 0x0112
_EXIF_BYTES = 1 << 16
_SHORT, _LONG = 3, 4
_BEFORE_EXIF = r"^\C*?(?:Exif\x00\x00|eXIf|EXIF\C{4})(II\*\x00|MM\x00\*)"
_HEADER_BYTES = 72
_PALETTE = 3
_BMP_MASKS = (0xFF0000, 0xFF00, 0xFF)


def decode(contents: tf.Tensor, channels: int = 3) -> tf.Tensor:
    """The upright uint8 pixels of one encoded file, for a model with so many `channels`.

    With 4 they are RGBA. Otherwise they are RGB, with transparency laid over white.
    """

    def has(marker: bytes, at: int = 0) -> tf.Tensor:
        return tf.strings.substr(contents + " " * 16, at, len(marker)) == marker

    def finished(pixels: tf.Tensor) -> tf.Tensor:
        if channels == 4:
            return _with_alpha(pixels)
        return tf.cond(
            tf.shape(pixels)[-1] == 4,
            lambda: tf.cast(
                tf.round(over_white(tf.cast(_with_alpha(pixels), tf.float32))), tf.uint8
            ),
            lambda: pixels,
        )

    header = _bytes(tf.strings.substr(contents, 0, _HEADER_BYTES), _HEADER_BYTES)
    kinds = [
        (has(b"\xff\xd8"), lambda: _jpeg(contents)),
        (has(b"\x89PNG"), lambda: _png(contents, header)),
        (has(b"WEBP", 8), lambda: tf.io.decode_webp(contents)[0]),
    ]
    pixels = tf.case(kinds, lambda: _bmp(contents, header))
    image = tf.ensure_shape(finished(pixels), (None, None, max(channels, 3)))
    # A BMP has no EXIF block, but its raw pixels could spell one.
    return _upright(image, tf.where(has(b"BM"), tf.constant(1, tf.int64), _orientation(contents)))


def _jpeg(contents: tf.Tensor) -> tf.Tensor:
    with _within_limit(*tf.unstack(tf.io.extract_jpeg_shape(contents)[:2], 2)):
        return tf.io.decode_jpeg(contents, 3, dct_method="INTEGER_ACCURATE")


def _png(contents: tf.Tensor, header: tf.Tensor) -> tf.Tensor:
    depth, kind = header[24], header[25]

    def deep() -> tf.Tensor:
        values = tf.cast(tf.io.decode_png(contents, 4, tf.uint16), tf.float32)
        span = tf.reduce_max(values[..., :3]) - tf.reduce_min(values[..., :3])
        with _requiring((span == 0) | (span >= LEAST_SPAN), f"In one image, {TOO_FAINT}."):
            return tf.cast(tf.round(values / 257), tf.uint8)

    def shallow() -> tf.Tensor:
        # TensorFlow makes up an alpha of 2**depth - 1. Below 8 bits, a real one is 0 or 255.
        rgb, alpha = tf.split(tf.io.decode_png(contents, 4), [3, 1], -1)
        opaque = tf.constant(255, tf.uint8)
        return tf.concat([rgb, tf.where((depth < 8) & (alpha > 0), opaque, alpha)], -1)

    with _within_limit(*(_number(header, at, 4, tf.constant(True)) for at in (16, 20))):
        kinds = [(depth == 16, deep), (kind == _PALETTE, lambda: tf.io.decode_png(contents))]
        return tf.case(kinds, shallow)


def _bmp(contents: tf.Tensor, header: tf.Tensor) -> tf.Tensor:
    def field(at: int, size: int = 4) -> tf.Tensor:
        return _number(header, at, size, tf.constant(False))

    # TensorFlow would read a palette as grey levels, and knows one order of the channels.
    length, depth, compression = field(14), field(28, 2), field(30)
    alpha_mask = tf.where((compression == 3) & (length >= 56), field(66), 0)
    masks = tf.stack([field(at) for at in (54, 58, 62)])
    usual = tf.reduce_all(masks == tf.constant(_BMP_MASKS, tf.int64))
    usual &= (alpha_mask == 0) | (alpha_mask == 0xFF000000)
    known = (field(0, 2) == int.from_bytes(b"BM", "little")) & (length >= 40) & (depth >= 24)
    known &= (compression == 0) | ((compression == 3) & usual)
    with _requiring(known, "Send JPEG, PNG, WebP or RGB BMP files."):
        pixels = tf.io.decode_bmp(contents)
    return pixels[..., : tf.where(alpha_mask == 0, 3, 4)]


def _with_alpha(pixels: tf.Tensor) -> tf.Tensor:
    missing = 4 - tf.shape(pixels)[-1]
    rgba = tf.pad(pixels, [(0, 0), (0, 0), (0, missing)], constant_values=255)
    return tf.ensure_shape(rgba, (None, None, 4))


def _within_limit(height: tf.Tensor, width: tf.Tensor) -> Any:
    pixels = tf.cast(height, tf.int64) * tf.cast(width, tf.int64)
    message = f"An image has more than the limit of {MAX_PIXELS:,} pixels."
    return _requiring(pixels <= MAX_PIXELS, message)


def _requiring(condition: tf.Tensor, message: str) -> Any:
    """A context whose ops run only if `condition` holds. The request fails otherwise."""
    return tf.control_dependencies([tf.Assert(condition, [message])])


def _orientation(contents: tf.Tensor) -> tf.Tensor:
    """The EXIF orientation, 1 to 8, from the first directory of the file's TIFF block."""
    block = _bytes(tf.strings.regex_replace(contents, _BEFORE_EXIF, r"\1"), _EXIF_BYTES)
    big_endian = block[0] == ord("M")
    directory = _number(block, 4, 4, big_endian)
    index = tf.range(MOST_TAGS, dtype=tf.int64)
    entries = directory + 2 + 12 * index
    found = index < _number(block, directory, 2, big_endian)
    found &= big_endian | (block[0] == ord("I"))
    found &= _number(block, entries, 2, big_endian) == _ORIENTATION_TAG
    kind = _number(block, entries + 2, 2, big_endian)
    found &= ((kind == _SHORT) | (kind == _LONG)) & (
        _number(block, entries + 4, 4, big_endian) == 1
    )
    short, long = (_number(block, entries + 8, size, big_endian) for size in (2, 4))
    return tf.reduce_max(tf.where(found, tf.where(kind == _LONG, long, short), 1))


def _upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def among(*values: int) -> tf.Tensor:
        return tf.reduce_any(orientation == tf.constant(values, tf.int64))

    turned = tf.cond(among(5, 6, 7, 8), lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
    return tf.reverse(turned, tf.where([among(3, 4, 7, 8), among(2, 3, 6, 7)])[:, 0])


def _bytes(text: tf.Tensor, count: int) -> tf.Tensor:
    return tf.cast(tf.io.decode_raw(text, tf.uint8, fixed_length=count), tf.int64)


def _number(data: tf.Tensor, at: tf.Tensor | int, size: int, big_endian: tf.Tensor) -> tf.Tensor:
    """The unsigned integers of `size` bytes that start `at`."""
    offsets = tf.range(size, dtype=tf.int64)
    positions = tf.minimum(tf.cast(at, tf.int64)[..., None] + offsets, data.shape[0] - 1)
    powers = tf.where(big_endian, size - 1 - offsets, offsets)
    return tf.reduce_sum(tf.bitwise.left_shift(tf.gather(data, positions), 8 * powers), -1)
