"""Turns an image file into upright 8-bit pixels, however it was saved.

`tf_robust.serving.decode` must give the same pixels for every file that it accepts.
"""

import contextlib
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from tf_robust.data.request import SPLITS_VERSION
from tf_robust.ground.errors import InputError

MAX_PIXELS = 64_000_000
"""Larger images are refused from their header, before any memory is spent on them."""

LEAST_SPAN = 4096
"""A 16-bit image whose values span less than this would keep at most 16 of its levels in 8 bits."""

TOO_FAINT = (
    "its values fill under a sixteenth of their range, as 10- or 12-bit data in a 16-bit file "
    "does, so 8 bits would lose the detail. Scale all the images by one factor to fill the "
    "range: 64 for 10 bits, or 16 for 12"
)

MOST_TAGS = 512
"""How many entries of an EXIF block are searched for the orientation."""

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_TURNS = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))
"""What makes an image upright, for each EXIF orientation."""


def decode(path: Path, *, alpha: bool = False, version: int = SPLITS_VERSION) -> np.ndarray:
    """The RGB pixels of `path`, with EXIF rotation applied and transparency laid over white.

    Args:
        alpha: Give RGBA instead, with the file's own transparency.
        version: Version 1 gives the pixels that release 0.2.0 gave.
    """
    with _opened(path) as stored:
        image = _in_eight_bits(stored, path, version)
        if (turn := _TURNS.get(_orientation(stored, version))) is not None:
            image = image.transpose(turn)
        if image.has_transparency_data and not alpha:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.asarray(image.convert("RGBA" if alpha else "RGB"))


def stored_shape(path: Path, version: int = SPLITS_VERSION) -> tuple[int, int, int]:
    """Height, width and channels (1 or 3) as the image is shown, from the header alone."""
    with _opened(path) as image:
        turned = "exif" in image.info and _orientation(image, version) in (5, 6, 7, 8)
        height, width = image.size if turned else image.size[::-1]
        return height, width, 1 if image.mode in _GREY_MODES else 3


def _in_eight_bits(image: Image.Image, path: Path, version: int) -> Image.Image:
    """Decodes `image`. Pillow's own conversion clips deep images, where they need scaling."""
    is_deep = any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))
    image.load()
    is_grey = image.mode.startswith("I") or image.mode == "F"
    top = 1 if image.mode == "F" else 65535
    if version == 1:
        is_deep = False
    elif isinstance(image, TiffImagePlugin.TiffImageFile):
        top = 4095 if image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE) == (12,) else top
    if is_deep and image.format == "PNG" and (not is_grey or image.has_transparency_data):
        # Pillow drops the low byte of colours, and with it which colour is the transparent one.
        values = tf.io.decode_png(path.read_bytes(), 4, tf.uint16).numpy()
    elif is_grey:
        values = np.asarray(image)
    elif is_deep and image.format == "TIFF":
        values, top = np.asarray(image.convert("RGBA")), 255
    else:
        return image
    if not 0 <= values.min() <= values.max() <= top:
        raise InputError(f"{path}: its pixels are neither 16-bit nor floats in [0, 1]")
    span = float(np.ptp(values if values.ndim == 2 else values[..., :3]))
    if 0 < span * 65535 / top < LEAST_SPAN and version > 1:
        raise InputError(f"{path}: {TOO_FAINT}")
    return Image.fromarray(np.rint(values.astype(np.float64) / top * 255).astype(np.uint8))


def _orientation(image: Image.Image, version: int) -> int:
    """The orientation in the file's EXIF block, or 1 for upright if that is missing or damaged.

    The served model follows the same few steps. Pillow's parser would also heed XMP, which browsers
    ignore, and treats damage in ways that a graph cannot copy.
    """
    with contextlib.suppress(KeyError, SyntaxError, TypeError, ValueError, struct.error):
        if version == 1:
            return int(image.getexif()[ExifTags.Base.Orientation])
        block = image.info["exif"].removeprefix(b"Exif\0\0")
        order = {b"II*\0": "<", b"MM\0*": ">"}[block[:4]]
        (start,) = struct.unpack_from(f"{order}I", block, 4)
        (count,) = struct.unpack_from(f"{order}H", block, start)
        for entry in range(start + 2, start + 2 + 12 * min(count, MOST_TAGS), 12):
            tag, kind, length = struct.unpack_from(f"{order}HHI", block, entry)
            if (tag, length) == (ExifTags.Base.Orientation, 1):
                return int(struct.unpack_from(order + {3: "H", 4: "I"}[kind], block, entry + 8)[0])
    return 1


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Opens `path`. Whatever goes wrong with it, then or while it is in use, names the file."""
    too_large = f"{path}: it has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=_FORMATS)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except UnidentifiedImageError:
        cause = f"not a {', '.join(_FORMATS)} image" if path.stat().st_size else "empty"
        remedy = ". Export it as JPEG" if path.suffix.lower() in (".heic", ".heif") else ""
        raise InputError(f"{path}: it is {cause}{remedy}") from None
    except Exception as error:  # Each of Pillow's decoders has its own ways to fail.
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
