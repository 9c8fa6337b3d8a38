"""Reads the names of a model's classes from what `--classes` gives."""

import collections
import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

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


def repeated(names: Iterable[str]) -> list[str]:
    """The names that stand for more than one output, as "crane" does in ImageNet."""
    return [name for name, count in collections.Counter(names).items() if count > 1]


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
