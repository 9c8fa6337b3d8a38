"""Finds the files of a published checkpoint, in a local folder or on the Hugging Face Hub."""

import importlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

CONFIG, PREPROCESSOR, WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"

_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*(@[\w./-]+)?")
_MODEL_SUFFIXES = (".keras", ".h5", ".hdf5", ".pb", ".tflite", ".onnx", ".safetensors", ".py")
_PUBLISHERS = ("timm", "facebook", "google")
_PINNED = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/convnext_pico.d1_in1k": "0d879cb0cfd9b851a13f007d3ed170dd049f1476",
    "timm/convnext_tiny.fb_in1k": "b43a6303c9fcf176d2d707478a128c2c91e93528",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
}
"""The revisions that were compared with PyTorch. A name without `@REVISION` gets these."""


class BackboneError(ValueError):
    """A checkpoint cannot be had, or cannot be rebuilt exactly.

    Attributes:
        reason: The message, without what gin appends to an exception that passes through it.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def names_backbone(name: Any) -> bool:
    """Whether `name` is a checkpoint's folder, or else has the form of a name on the Hub.

    A path that exists is never a name on the Hub. Nor is one that looks like a mistyped path,
    because it ends as a model file does or begins with a folder that exists.
    """
    if not isinstance(name, str):
        return False
    path = Path(name)
    if path.exists():
        return (path / WEIGHTS).is_file() and not (path / "model.keras").exists()
    if not (match := _HUB_NAME.fullmatch(name)) or path.suffix.lower() in _MODEL_SUFFIXES:
        return False
    return match["owner"] in _PUBLISHERS or not Path(match["owner"]).exists()


def read_settings(name: str, file: str) -> dict[str, Any]:
    """The contents of one of the checkpoint's JSON files."""
    path = locate(name, file)
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise BackboneError(f"{path} is not a JSON object: {error}.") from error


def read_weights(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a safetensors file by name."""
    failure = _extra("safetensors").SafetensorError
    try:
        return dict(_extra("safetensors.numpy").load_file(path))
    except (failure, OSError, TypeError) as error:
        raise BackboneError(f"{path} cannot be read as a safetensors file: {error}.") from error


def locate(name: str, file: str) -> Path:
    """The path of one of the checkpoint's files, which is downloaded if need be."""
    if Path(name).exists():
        if not (Path(name) / file).is_file():
            raise BackboneError(f"{name} must be a folder that holds the checkpoint's {file}.")
        return Path(name) / file
    repository, _, revision = name.partition("@")
    download = _extra("huggingface_hub").hf_hub_download
    try:
        return Path(download(repository, file, revision=revision or _PINNED.get(repository)))
    except Exception as error:  # The client lets through the errors of its HTTP library.
        raise BackboneError(
            f"The model {name} is no local path, and its {file} could not be downloaded from the "
            f"Hugging Face Hub ({type(error).__name__}). Check the spelling and the connection, "
            f"or give a folder that holds {CONFIG} and {WEIGHTS}."
        ) from error


def _extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BackboneError(
            "Pretrained weights need an extra: pip install 'tf-robust[pretrained]'"
        ) from error
