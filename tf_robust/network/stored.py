"""Reads and writes `.keras` files, with class names in a member that Keras passes over."""

import dataclasses
import importlib
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path

import keras

from tf_robust.ground import files
from tf_robust.ground.errors import InputError

_MEMBER = "tf_robust.json"


@dataclasses.dataclass(frozen=True)
class Stored:
    """A Keras model with what tf_robust knows about it.

    Attributes:
        image_shape: What it was trained on, or what its input declares. None if neither is known.
        classes: The names of its outputs, if its data had any.
        encoder: It returns features, and needs a head to classify.
        pixels: What it expects, if that is known, as it is of all that tf_robust saves.
    """

    model: keras.Model
    image_shape: tuple[int, ...] | None = None
    classes: Sequence[str] | None = None
    encoder: bool = False
    pixels: str | None = None


def save(stored: Stored, path: Path) -> None:
    notes = {
        "format_version": files.FORMAT_VERSION,
        "image_shape": stored.image_shape,
        "classes": stored.classes,
        "encoder": stored.encoder,
    }
    with files.atomic(path) as draft:
        stored.model.save(draft)
        with zipfile.ZipFile(draft, "a") as archive:
            archive.writestr(_MEMBER, json.dumps(notes))


def load(path: Path) -> Stored:
    """Loads in Keras's safe mode, which runs no code that the file holds."""
    for own_layers in ("tf_robust.models", "tf_robust.augment"):  # They register with Keras.
        importlib.import_module(own_layers)
    if path.suffix.lower() in (".h5", ".hdf5"):
        raise InputError(f"{path} is in Keras's old format. Load it, and save it as .keras.")
    try:
        with zipfile.ZipFile(path) as archive:
            notes = json.loads(archive.read(_MEMBER)) if _MEMBER in archive.namelist() else None
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
    except (OSError, ValueError, TypeError, KeyError, zipfile.BadZipFile) as error:
        cause = str(error).strip().rpartition("Exception encountered: ")[2].split(". ")[0][:300]
        raise InputError(
            f"{path} cannot be loaded: {cause}. It must be a Keras 3 file without Lambda layers. "
            "For custom layers, name the module that registers them: --gin_param='import mine'."
        ) from error
    if notes is None:
        return Stored(model, declared_shape(model))
    files.check_version(notes["format_version"], path)
    return Stored(model, tuple(notes["image_shape"]), notes["classes"], notes["encoder"], "0-1")


def declared_shape(model: keras.Model) -> tuple[int, ...] | None:
    """The height, width and channels that `model` was built for, if all three are fixed."""
    shape = getattr(model, "input_shape", None) or (model.get_build_config() or {}).get(
        "input_shape"
    )
    if shape is None or len(shape) != 4 or not all(isinstance(size, int) for size in shape[1:]):
        return None
    return tuple(shape[1:])
