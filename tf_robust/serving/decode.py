"""Decodes an image file inside the served graph, where Pillow cannot run.

It agrees with `tf_robust.data.decode` on JPEG, PNG, WebP and BMP, and rejects anything else.
"""

import tensorflow as tf

from tf_robust.data.decode import MAX_PIXELS

_ORIENTATION_TAG = 0x0112
_EXIF_BYTES = 1 << 13
_MOST_TAGS = 128
_BEFORE_EXIF = r"^\C*?(?:Exif\x00\x00|eXIf|EXIF\C{4})(II\*\x00|MM\x00\*)"


def decode(contents: tf.Tensor) -> tf.Tensor:
    """The upright RGB uint8 pixels of one encoded file, with transparency laid over white."""

    def has(marker: bytes, at: int = 0) -> tf.Tensor:
        return tf.strings.substr(contents + " " * 16, at, len(marker)) == marker

    header = _bytes(tf.strings.substr(contents, 0, 32), 32)

    def jpeg() -> tf.Tensor:
        with _within_limit(*tf.unstack(tf.io.extract_jpeg_shape(contents)[:2], 2)):
            return tf.io.decode_jpeg(contents, 3, dct_method="INTEGER_ACCURATE")

    def png() -> tf.Tensor:
        with _within_limit(*(_number(header, at, 4, tf.constant(True)) for at in (16, 20))):
            return _over_white(tf.cast(tf.io.decode_png(contents, 4, tf.uint16), tf.float32) / 257)

    def webp() -> tf.Tensor:
        frame = tf.cast(tf.io.decode_webp(contents)[0], tf.float32)
        opaque = 4 - tf.shape(frame)[-1]
        return _over_white(tf.pad(frame, [(0, 0), (0, 0), (0, opaque)], constant_values=255))

    def bmp() -> tf.Tensor:
        # Fewer bits mean a palette, which TensorFlow would read as grey levels.
        known = has(b"BM") & (header[28] >= 24)
        with tf.control_dependencies(
            [tf.Assert(known, ["Send JPEG, PNG, WebP or RGB BMP files."])]
        ):
            return tf.io.decode_bmp(contents, 3)

    kinds = [(has(b"\xff\xd8"), jpeg), (has(b"\x89PNG"), png), (has(b"WEBP", 8), webp)]
    image = tf.ensure_shape(tf.case(kinds, bmp), (None, None, 3))
    return _upright(image, _orientation(contents))


def _within_limit(height: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    pixels = tf.cast(height, tf.int64) * tf.cast(width, tf.int64)
    message = f"An image has more than the limit of {MAX_PIXELS:,} pixels."
    return tf.control_dependencies([tf.Assert(pixels <= MAX_PIXELS, [message])])


def _over_white(rgba: tf.Tensor) -> tf.Tensor:
    return tf.saturate_cast(tf.round(255 + (rgba[..., :3] - 255) * rgba[..., 3:] / 255), tf.uint8)


def _orientation(contents: tf.Tensor) -> tf.Tensor:
    """The EXIF orientation, 1 to 8, from the first directory of the file's TIFF block."""
    block = _bytes(tf.strings.regex_replace(contents, _BEFORE_EXIF, r"\1"), _EXIF_BYTES)
    big_endian = block[0] == ord("M")
    directory = _number(block, 4, 4, big_endian)
    index = tf.range(_MOST_TAGS, dtype=tf.int64)
    entries = directory + 2 + 12 * index
    found = (index < _number(block, directory, 2, big_endian)) & (
        big_endian | (block[0] == ord("I"))
    )
    found &= _number(block, entries, 2, big_endian) == _ORIENTATION_TAG
    return tf.reduce_max(tf.where(found, _number(block, entries + 8, 2, big_endian), 1))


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
