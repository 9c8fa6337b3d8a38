"""Finds the image file that a cell of a table names, however little of its path the cell gives."""

import collections
import functools
import os
from pathlib import Path

from tf_robust.data import listing
from tf_robust.ground.errors import InputError

_FOLDERS_OF_TABLES = {"annotations", "labels", "meta", "metadata", "splits", "lists", "csv"}


class FileFinder:
    """Looks for images in the folder of a table, at any depth."""

    def __init__(self, folder: Path) -> None:
        beside = folder.absolute().name.lower() in _FOLDERS_OF_TABLES
        self.folder = folder.absolute().parent if beside else folder

    def candidates(self, cell: str) -> list[Path]:
        """The files whose path ends most like `cell`, which may lack the file's extension."""
        cell = cell.replace("\\", "/")
        direct = self.folder / cell
        if os.path.isfile(direct) and not listing.is_note(direct):  # noqa: PTH113
            return [direct]  # `Path.is_file` would raise for a long cell, such as a caption.
        parts = listing.composed(cell).split("/")
        names, stems = self._files
        found = names.get(parts[-1]) or stems.get(parts[-1]) or []
        for depth in range(2, len(parts) + 1):
            closer = [path for path in found if _ancestor(path, depth) == parts[-depth]]
            if not closer:
                break
            found = closer
        return found

    def find(self, cell: str, split: str, label: str) -> Path | None:
        """The one file that `cell` names. Among namesakes, the row's split and label decide."""
        found = self.candidates(cell)
        for hint, meaning in ((split, listing.split_in), (label, listing.composed)):
            if len(found) > 1:
                found = [
                    path for path in found if hint in map(meaning, self._within(path))
                ] or found
        if len(found) > 1:
            raise InputError(
                f"{cell!r} could mean {found[0]} or {found[1]}. Give each file's folder and "
                "extension in the table."
            )
        return found[0] if found else None

    def _within(self, path: Path) -> tuple[str, ...]:
        return path.parts[len(self.folder.parts) : -1]

    @functools.cached_property
    def _files(self) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
        names, stems = collections.defaultdict(list), collections.defaultdict(list)
        for path in listing.all_files(self.folder):
            if not listing.is_note(path):
                names[listing.composed(path.name)].append(path)
                stems[listing.composed(path.stem)].append(path)
        return names, stems


def _ancestor(path: Path, depth: int) -> str | None:
    return listing.composed(path.parts[-depth]) if depth <= len(path.parts) else None
