"""Finds the image files of a folder, with their splits and classes."""

import dataclasses
import logging
import os
import unicodedata
from pathlib import Path

from tf_robust.ground.errors import InputError

_SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
TABLES = (".csv", ".tsv", ".jsonl", ".parquet")
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r", "$recycle.bin"}
_NOTES = {".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".yaml", ".yml", ".aae"}
_VIDEOS = {".mov", ".mp4", ".avi"}
_NOTE_NAMES = {"readme", "license", "licence"}

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Listing:
    """Image files and the name of each one's class, or None for unlabelled files."""

    paths: list[Path]
    spelt: list[str] | None

    @property
    def names(self) -> list[str] | None:
        """The class names in one form, since macOS stores accents apart from their letters."""
        return self.spelt and [unicodedata.normalize("NFC", name) for name in self.spelt]


def list_splits(folder: Path) -> dict[str, Listing]:
    """The files under `folder`, by split. Without `train/`, `val/` or `test/`, all are "train"."""
    if lists := sorted(folder.glob("*_labels.txt")):
        return {_split_of(path): _from_list(path) for path in lists}
    subfolders = [entry for entry in _entries(folder) if entry.is_dir()]
    splits = {_SPLIT_NAMES.get(entry.name.lower(), ""): entry for entry in subfolders}
    # A class may be called "train" or "test", but then it has images and no folders in it.
    holds_classes = any(
        name and any(entry.is_dir() for entry in _entries(path)) for name, path in splits.items()
    )
    if not subfolders or ("" in splits and not holds_classes):
        return {"train": _classes(folder)}
    if "" in splits or len(splits) < len(subfolders):
        raise InputError(
            f"{folder} has the folders {sorted(entry.name for entry in subfolders)}. Give either "
            "class folders, or one each of train, val and test with class folders inside."
        )
    return {name: _classes(path) for name, path in splits.items()}


def other_domains(domain: Path) -> list[Path]:
    """The folders beside `domain`, unless it is a split and they are the other splits."""
    if domain.name.lower() in _SPLIT_NAMES:
        return []
    return [entry for entry in _entries(domain.parent) if entry.is_dir() and entry != domain]


def image_files(folder: Path) -> list[Path]:
    """Every file at any depth, but for system litter, text notes and videos."""
    found, notes, pending, seen = [], [], [folder], set()
    while pending:
        current = pending.pop()
        if (real := current.resolve()) in seen:
            continue
        seen.add(real)
        for entry in _entries(current):
            if entry.is_dir():
                pending.append(entry)
            elif _is_note(entry):
                notes.append(entry)
            else:
                found.append(entry)
    if notes:
        _log.info("Passing over text and video files: %d, such as %s.", len(notes), notes[0])
    return sorted(found)


def _classes(folder: Path) -> Listing:
    entries = _entries(folder)
    subfolders = [entry for entry in entries if entry.is_dir()]
    loose = [entry for entry in entries if not entry.is_dir() and not _is_note(entry)]
    if not subfolders:
        if not loose:
            raise InputError(f"There are no images in {folder}.")
        return Listing(loose, None)
    if loose:
        raise InputError(
            f"{loose[0]} lies beside the class folders, so it has no class. Move it into one, or "
            f"out of {folder}. There are {len(loose)} such files."
        )
    inner = {tuple(e.name for e in _entries(subfolder) if e.is_dir()) for subfolder in subfolders}
    if len(inner) == 1 and len(shared := inner.pop()) > 1:
        raise InputError(
            f"Every folder of {folder} holds the same folders {list(shared)}, so it is unclear "
            "which are the classes. For domains, name each as --data, or leave one out: "
            f"--test_data={subfolders[0]}."
        )
    paths, names = [], []
    for subfolder in subfolders:
        found = image_files(subfolder)
        if not found:
            _log.warning("The class folder %s has no images.", subfolder)
        paths += found
        names += [readable(subfolder.name)] * len(found)
    if not paths:
        raise InputError(f"There are no images in {folder}.")
    return Listing(paths, names)


def _from_list(path: Path) -> Listing:
    """MNIST-M's layout: `NAME_labels.txt` has lines of "file label" for the folder `NAME`."""
    folder = path.with_name(path.name.removesuffix("_labels.txt"))
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    rows = [line.rsplit(maxsplit=1) for line in lines if line.strip()]
    if not rows or any(len(row) != 2 for row in rows):
        raise InputError(f"Each line of {path} must be a file name and a label.")
    return Listing([folder / name.strip() for name, _ in rows], [label for _, label in rows])


def _split_of(label_list: Path) -> str:
    return _SPLIT_NAMES.get(label_list.stem.split("_")[-2].lower(), "train")


def _entries(folder: Path) -> list[Path]:
    return sorted(
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name.lower() not in _LITTER
    )


def _is_note(path: Path) -> bool:
    return path.suffix.lower() in _NOTES | _VIDEOS or path.name.lower() in _NOTE_NAMES


def readable(name: str) -> str:
    """`name` with a placeholder for any byte that is not UTF-8, so that it can be printed."""
    return os.fsencode(name).decode(errors="replace")
