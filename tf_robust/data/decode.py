"""Turns an image file into upright 8-bit RGB, however it was saved."""

import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from tf_robust.ground.errors import InputError

MAX_PIXELS = 64_000_000
"""Larger images are refused from their header, before any memory is spent on them."""

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")


def decode(path: Path) -> np.ndarray:
    """The pixels of `path`, with EXIF rotation applied and transparency laid over white."""
    with _opened(path) as stored:
        try:
            image = ImageOps.exif_transpose(stored)
        except (OSError, SyntaxError, ValueError) as error:
            raise InputError(f"{path}: {error}") from error
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips deep images, where they need scaling.
        values = np.asarray(image, np.float64) / (1 if image.mode == "F" else 65535)
        if not 0 <= values.min() <= values.max() <= 1:
            raise InputError(f"{path}: its pixels are neither 16-bit nor floats in [0, 1]")
        image = Image.fromarray(np.rint(values * 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def stored_shape(path: Path) -> tuple[int, int, int]:
    """Height, width and channels (1 or 3) as the image is shown, from the header alone."""
    with _opened(path) as image:
        # Asking a PNG for its EXIF data would decode it.
        tags = image.getexif() if "exif" in image.info else {}
        turned = tags.get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        height, width = image.size if turned else image.size[::-1]
        return height, width, 1 if image.mode in _GREY_MODES else 3


def _opened(path: Path) -> Image.Image:
    too_large = f"{path}: it has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=_FORMATS)
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except UnidentifiedImageError:
        cause = f"not a {', '.join(_FORMATS)} image" if path.stat().st_size else "empty"
        remedy = ". Export it as JPEG" if path.suffix.lower() in (".heic", ".heif") else ""
        raise InputError(f"{path}: it is {cause}{remedy}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise InputError(too_large)
    return image
