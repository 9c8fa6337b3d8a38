"""A few numbers for each image that survive resizing and re-saving, and a search among them.

An outline holds the image's lowest cosine frequencies, in grey levels: 56 of its brightness, and
9 of each colour channel. The distance between two outlines is thus the root mean square difference
between blurred versions of the images, whatever their sizes.
"""

import functools

import numpy as np
import scipy.spatial

_BAND, _COLOUR_BAND = 8, 3
_COLOUR_WEIGHT = 0.3
_LUMA = (0.299, 0.587, 0.114)

_TOLERANCE = 0.125
"""How far a copy may be from its original, as a share of the image's contrast."""

_CROWD, _CROWD_RATIO = 10, 4
"""A copy is also four times nearer than the tenth nearest image. Distinct images that look alike,
such as handwritten ones or parts on a conveyor, are all about as near to each other."""

_SEARCHED, _CANDIDATES = 16, 24
"""The tree searches the first 16 numbers for 24 candidates, which are then compared in full."""

_AT_ONCE = 1024


def outlines_of(pixels: np.ndarray) -> np.ndarray:
    """The outlines of a batch of uint8 images, one to a row."""
    count, height, width, channels = pixels.shape
    down = _cosines(height) @ pixels.reshape(count, height, -1).astype(np.float32)
    across = np.moveaxis(down.reshape(count, _BAND, width, channels), 3, 1).reshape(-1, width)
    spectra = (across @ _cosines(width).T).reshape(count, channels, -1)
    mixture = [*_LUMA, *[0] * (channels - 3)] if channels >= 3 else [1 / channels] * channels
    brightness = np.array(mixture, np.float32) @ spectra
    parts = [brightness[:, _lowest(_BAND)]]
    if channels > 1:
        colour = (spectra - brightness[:, None])[..., _lowest(_COLOUR_BAND)]
        parts.append(_COLOUR_WEIGHT * colour.reshape(count, -1))
    # Tiny images are often alike by chance, so theirs are blank, and only exact copies count.
    return np.asarray(np.concatenate(parts, 1) * (min(height, width) >= _BAND), np.float16)


class OutlineIndex:
    """The outlines of distinct images, arranged so that the copies of any image are found fast."""

    def __init__(self, outlines: np.ndarray) -> None:
        self._outlines = outlines
        self._tree = scipy.spatial.KDTree(outlines[:, :_SEARCHED], 32, balanced_tree=False)

    def copies(self, queries: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The pairs that are copies, as rows of `queries` and rows of the index.

        Without `queries`, the index is searched for its own images.
        """
        own = int(queries is None)
        queries = self._outlines if queries is None else queries
        contrast = np.sqrt(np.square(queries[:, 1:], dtype=np.float32).sum(1))
        # An image without contrast has no outline to recognise. Sorting lets the rows that are
        # searched together share one radius.
        order = np.argsort(contrast)[np.count_nonzero(contrast < 1) :]
        pairs = [np.zeros((2, 0), np.int64)]
        for start in range(0, len(order), _AT_ONCE):
            rows = order[start : start + _AT_ONCE]
            radius = _TOLERANCE * contrast[rows]
            _, gaps = self._nearest(queries[rows], 3 + own, radius[-1])
            suspect = np.sort(gaps)[:, own] < radius
            if suspect.any():
                rows, radius = rows[suspect], radius[suspect]
                found, gaps = self._nearest(queries[rows], _CANDIDATES, np.inf)
                radius = np.minimum(radius, np.sort(gaps)[:, _CROWD - 1 + own] / _CROWD_RATIO)
                which, rank = np.nonzero(gaps < radius[:, None])
                pairs.append(np.stack([rows[which], found[which, rank]]))
        asked, matched = np.concatenate(pairs, 1)
        return asked, matched

    def _nearest(
        self, queries: np.ndarray, count: int, radius: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows of `count` near outlines, and their distances, which are infinite for none."""
        # With `eps`, the search skips branches that can hold nothing much nearer than it has.
        rough, found = self._tree.query(
            queries[:, :_SEARCHED], count, eps=1, distance_upper_bound=radius
        )
        which, rank = np.nonzero(np.isfinite(rough))
        # Grey images have shorter outlines, and are compared with others by brightness alone.
        width = min(queries.shape[1], self._outlines.shape[1])
        theirs = self._outlines[found[which, rank], :width].astype(np.float32)
        gaps = np.full(found.shape, np.inf)
        gaps[which, rank] = np.linalg.norm(theirs - queries[which, :width], axis=1)
        return found, gaps


@functools.cache
def _cosines(size: int) -> np.ndarray:
    """The first rows of the cosine transform, scaled so that the image's size cancels out."""
    frequency = np.arange(_BAND)[:, None]
    waves = np.cos(np.pi * frequency * (np.arange(size) + 0.5) / size)
    return np.asarray(waves * np.where(frequency, np.sqrt(2), 1) / size, np.float32)


@functools.cache
def _lowest(band: int) -> np.ndarray:
    """The positions in a flattened spectrum of the frequencies below `band`, lowest first."""
    frequency = np.hypot(*np.divmod(np.arange(_BAND**2), _BAND))
    return np.argsort(frequency, kind="stable")[: np.count_nonzero(frequency < band)]
