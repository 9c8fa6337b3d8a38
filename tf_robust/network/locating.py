"""Finds the model that a path names, and loads it by its kind."""

import contextlib
import zipfile
from pathlib import Path

from tf_robust.ground.errors import InputError
from tf_robust.network import keras2, queried, signatures, stored

_PREFERRED = ("model.keras", "encoder.keras")
_SUFFIXES = (".keras", ".h5", ".hdf5")


def model_path(path: Path) -> Path:
    """The Keras file or the SavedModel's folder that `path` is or holds."""
    if not path.exists():
        raise InputError(f"The model {path} does not exist.")
    if not path.is_dir():
        return path.parent if path.name == "saved_model.pb" else path
    # A Keras file comes first, because it is only data and a SavedModel is a program.
    for name in _PREFERRED:
        if (path / name).is_file():
            return path / name
    if (path / "saved_model.pb").exists():
        return path
    saved = sorted(file.parent for file in path.glob("[!.]*/saved_model.pb"))
    if versions := [folder for folder in saved if folder.name.isdecimal()]:
        return max(versions, key=lambda version: int(version.name))
    found = [
        file
        for file in sorted(path.glob("[!.]*"))
        if file.suffix.lower() in _SUFFIXES and not file.stem.endswith(".weights")
    ] or saved
    if len(found) > 1:
        names = ", ".join(file.name for file in found)
        raise InputError(f"{path} holds several models: {names}. Name one of them.")
    if not found:
        raise InputError(
            f"{path} holds no model.keras, nor any other model. If it is a run folder, repeat its "
            "`train` command to finish it."
        )
    return found[0]


def load(path: Path) -> stored.Stored:
    """Loads what `model_path` returned."""
    if path.is_dir():
        return signatures.load(path)
    if queried.names_one(path):
        return queried.load(path)
    if not keras2.wrote(path):
        return stored.load(path)
    if zipfile.is_zipfile(path):
        # Keras 3 reads many of the .keras files of Keras 2, and then needs no extra.
        with contextlib.suppress(InputError):
            return stored.load(path)
    return keras2.load(path)


def labels_beside(path: Path) -> Path | None:
    """The labels.txt that goes with the model at `path`, as Teachable Machine writes one."""
    places = (path / "labels.txt", path.absolute().parent / "labels.txt")
    return next((place for place in places if place.is_file()), None)
