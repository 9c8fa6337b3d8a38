"""Reads the names of a model's classes, and matches the classes of data to them."""

import collections
import os
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from tf_robust.data.pool import Pool, natural_key
from tf_robust.ground import files
from tf_robust.ground.errors import InputError

Names = Iterable[str] | files.PathLike
"""A list of names, one text with commas between them, or a file with one name a line."""


def read(given: Names) -> tuple[str, ...]:
    """The names in order, spelt in Unicode's composed form as the names of data are."""
    if isinstance(given, str) and "," in given and not os.path.isfile(given):  # noqa: PTH113
        names = [name.strip() for name in given.split(",")]
    elif isinstance(given, str | os.PathLike):
        names = _lines(Path(given).expanduser())
    else:
        names = [str(name) for name in given]
    names = [unicodedata.normalize("NFC", name) for name in names]
    if len(names) < 2 or not all(names):
        raise InputError(f"--classes needs a name for each of two or more classes, not {names}.")
    return tuple(names)


def aligned(pool: Pool, count: int, names: Sequence[str] | None) -> Pool:
    """`pool` with its labels numbered as the `count` outputs of a model, which may have `names`."""
    own = pool.classes or ()
    if names and own and all(name.isdecimal() and name not in names for name in own):
        return pool.aligned(count, None).aligned(count, names)
    counts = collections.Counter(names or ())
    if repeated := [name for name in own if counts[name] > 1]:
        raise InputError(
            f"Several outputs of the model are called {repeated[0]!r}, so the images of that class "
            "cannot be scored. Give --classes a different name for each output."
        )
    return pool.aligned(count, names)


def usual_orders(pool: Pool, count: int) -> list[Sequence[str] | None]:
    """The orders in which common tools number the classes of `pool`, the likeliest first.

    None stands for the pool's own order, in which a name that is a number is that output.
    """
    names = pool.classes or ()
    spelt = dict(zip(names, pool.spellings or names, strict=True))
    # Keras sorts the folders' names as they are spelt on disk, and so puts 10 before 2.
    orders = [sorted(names, key=spelt.__getitem__), names, sorted(names)]
    orders += [sorted(names, key=str.upper), sorted(names, key=natural_key)]
    orders = orders if len(names) == count else []
    if names and all(name.isdecimal() for name in names):
        return [None, *orders, sorted(map(str, range(count)))]
    return [*orders[:1], None, *orders] if list(names) == sorted(names) else [None, *orders]


def _lines(path: Path) -> list[str]:
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"The class names in {path} cannot be read: {error}. Give --classes a UTF-8 file with "
            "one name a line, or the names with commas between them."
        ) from error
    # Teachable Machine starts each line with the number of the output.
    parts = [line.split(maxsplit=1) for line in lines]
    if all(len(part) == 2 and part[0] == str(index) for index, part in enumerate(parts)):
        return [name for _, name in parts]
    return lines
