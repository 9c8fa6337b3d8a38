"""Reads and writes `.keras` files, with class names in a member that Keras passes over."""

import contextlib
import dataclasses
import importlib
import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import keras

from tf_robust import models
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
    """Loads a file of Keras 3 in its safe mode, which runs no code that the file holds."""
    for own_layers in ("tf_robust.models", "tf_robust.augment"):  # They register with Keras.
        importlib.import_module(own_layers)
    notes = None
    with explained(path):
        if path.suffix.lower() not in (".h5", ".hdf5"):
            with zipfile.ZipFile(path) as archive:
                if _MEMBER in archive.namelist():
                    notes = json.loads(archive.read(_MEMBER))
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
    if notes is None:
        return Stored(model, models.image_shape_of(model))
    files.check_version(notes["format_version"], path)
    return Stored(model, tuple(notes["image_shape"]), notes["classes"], notes["encoder"], "0-1")


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong in loading the Keras file `path` into one message."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Keras lets through whatever a layer's constructor raises.
        cause = str(error).strip().rpartition("Exception encountered: ")[2].split(". ")[0][:300]
        raise InputError(
            f"{path} cannot be loaded: {cause}. It must be a whole Keras model without Lambda "
            "layers. For custom layers, name the module that registers them: "
            "--gin_param='import mine'."
        ) from error
