"""`export`, for any model and any data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tf_robust import data, serving
from tf_robust.augment.voting import Vote
from tf_robust.ground import files
from tf_robust.ground.errors import InputError, naming_arguments
from tf_robust.network import OpenedModel, class_names, queried
from tf_robust.runs.folder import RunFolder


@naming_arguments({"data": "images", "output": "folder"})
def export(
    model: Any,
    folder: files.PathLike,
    *,
    format: str | None = None,
    quantize: str | None = None,
    sigma: float | None = None,
    draws: int | None = None,
    classes: class_names.Names | None = None,
    pixels: str | None = None,
    images: Any = None,
    columns: Mapping[str, str] | None = None,
) -> Path:
    """Writes a model for serving or for a phone, with its class names, and returns the path.

    The export appears only once it has been reloaded in its own runtime, and found to agree with
    `model` on clean and on adversarial images.

    Args:
        model: A Keras 3 or Keras 2 model, a `.keras` or `.h5` file, a SavedModel or a run folder.
        folder: For a SavedModel, the folder that gains a new version, as TensorFlow Serving expects
            them. For the other formats, the `.tflite` or `.onnx` file to write.
        format: "saved_model", "litert" or "onnx". By default the ending of `folder` decides.
        quantize: "int8" makes a LiteRT file a quarter of the size. It needs `images`.
        sigma: Serve the smoothed classifier that `certify` speaks of, with this noise. By default
            it is the one that a run trained with, if any, and 0 serves the network alone.
        draws: How many noisy copies of an image vote in the smoothed classifier. By default 200.
        classes: The names of its outputs in order, as for `evaluate`. By default they are those
            that the model or `images` carry, or else the outputs' numbers.
        pixels: What the model expects, as for `evaluate`. The export takes plain images anyway.
        images: Training images, in any form that `evaluate` takes. With labels they measure the
            pixels and the order of the classes. They also calibrate int8, and settle an input size
            that the model leaves open.
        columns: As for `evaluate`.
    """
    path = Path(folder).expanduser()
    kind = _checked_format(path, format, quantize, has_images=images is not None)
    opened, run = OpenedModel.of(model, pixels, classes), RunFolder.of_model(model)
    sigma = run.sigma if run and sigma is None else sigma
    if draws is not None and not sigma:
        raise InputError("--draws is for the smoothed classifier, which needs a --sigma.")
    vote = Vote(sigma, Vote.draws if draws is None else draws) if sigma else None
    if vote and kind != "saved_model":
        raise InputError(
            "Only a SavedModel can hold the smoothed classifier. Give a folder as --output, or "
            "--sigma=0 for the network alone, which has no guarantee."
        )
    pool = None if images is None else data.load(images, opened.image_shape, columns=columns).train
    # The data of a run holds its test images too, which must not help to calibrate it.
    seen = run.seen() if run and quantize else None
    if pool and seen and (trained_on := seen.contains(pool)).any():
        pool = pool.select(np.flatnonzero(trained_on))
    return serving.write(opened, path, pool, kind=kind, quantize=quantize, vote=vote)


def _checked_format(path: Path, given: str | None, quantize: str | None, has_images: bool) -> str:
    implied = queried.SUFFIXES.get(path.suffix.lower(), "saved_model")
    endings = {kind: suffix for suffix, kind in queried.SUFFIXES.items()}
    if given not in (None, "saved_model", *endings):
        raise InputError(f"--format must be saved_model, litert or onnx, not {given!r}.")
    if given not in (None, implied) or (implied != "saved_model" and path.is_dir()):
        wanted = (
            f"a file that ends in {endings[given or implied]}" if given != "saved_model" else ""
        )
        raise InputError(
            f"For this format, --output must be {wanted or 'a folder'}, unlike {path}."
        )
    if quantize not in (None, "int8") or (quantize and implied != "litert"):
        raise InputError("The only choice of --quantize is int8, and it needs --format=litert.")
    if quantize and not has_images:
        raise InputError("--quantize=int8 needs --data, some training images to calibrate on.")
    return implied
