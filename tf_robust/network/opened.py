"""The model under test: a Keras model, a `.keras` file, a run folder or a SavedModel."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tf_robust import models
from tf_robust.data import Pool
from tf_robust.ground.errors import InputError
from tf_robust.network import logits, stored
from tf_robust.network.classifier import Classifier
from tf_robust.network.logits import LogitsFn
from tf_robust.network.runner import Network
from tf_robust.network.scaling import on_unit_pixels


@dataclasses.dataclass(frozen=True)
class OpenedModel:
    """A model before its input size is settled. Make one with `OpenedModel.of`.

    Attributes:
        image_shape: What it declares, if anything.
        classes: The names that it carries, if any.
        pixels: What it expects, as a key of `models.SCALINGS`, or None to find out.
    """

    model: Any
    name: str
    image_shape: tuple[int, ...] | None
    classes: Sequence[str] | None
    pixels: str | None = None

    @classmethod
    def of(cls, model: Any, pixels: str | None = None) -> "OpenedModel":
        if isinstance(model, OpenedModel):
            return model
        if pixels not in (None, *models.SCALINGS):
            raise InputError(f"pixels must be one of {', '.join(models.SCALINGS)}, not {pixels!r}.")
        if isinstance(model, keras.Model):
            return cls(model, model.name, stored.declared_shape(model), None, pixels)
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"A model is a Keras model or a path, not {type(model).__name__}.")
        path = Path(model).expanduser()
        if folder := _newest_saved_model(path):
            saved = _Saved(folder)
            return cls(saved, str(model), saved.image_shape, saved.classes, pixels)
        found = stored.load(keras_file(path))
        return cls(
            found.model, str(model), found.image_shape, found.classes, pixels or found.pixels
        )

    def settled(self, pool: Pool) -> "OpenedModel":
        """This model, with the names of the classes of `pool` if it has none."""
        count = self.classifier(pool.image_shape).class_count
        return dataclasses.replace(self, classes=pool.aligned(count, self.classes).classes)

    def aligned(self, pool: Pool) -> Pool:
        """`pool` with its labels numbered as the outputs of this settled model are."""
        return pool.aligned(self.classifier(pool.image_shape).class_count, self.classes)

    def classifier(self, image_shape: tuple[int, ...]) -> "Classifier":
        if isinstance(self.model, _Saved):
            function = self.model.logits_fn(image_shape, self.pixels or "0-1")
            return Classifier(function, lambda: function, image_shape, self.model.weights)
        network = Network(on_unit_pixels(self.model, self.pixels, image_shape), image_shape)
        return Classifier(network.plain, network.frozen, image_shape, self.model.weights)


def keras_file(path: Path) -> Path:
    """`path`, or the model of the run folder that it names."""
    if path.is_dir() and not (path / "model.keras").exists():
        raise InputError(
            f"{path} holds no model.keras. If it is a run folder, repeat its `train` command to "
            "finish it."
        )
    if not path.exists():
        raise InputError(f"The model {path} does not exist.")
    return path / "model.keras" if path.is_dir() else path


def _newest_saved_model(path: Path) -> Path | None:
    if (path / "saved_model.pb").exists():
        return path
    versions = [p.parent for p in path.glob("*/saved_model.pb") if p.parent.name.isdecimal()]
    return max(versions, key=lambda version: int(version.name), default=None)


class _Saved:
    """The float signature of a SavedModel."""

    def __init__(self, folder: Path) -> None:
        try:
            self._loaded = tf.saved_model.load(str(folder))
        except (OSError, ValueError, tf.errors.OpError) as error:
            raise InputError(f"The SavedModel {folder} cannot be loaded: {error}") from error
        signatures = self._loaded.signatures
        for name in sorted(signatures, key=lambda n: (n != "serve_float", n != "serving_default")):
            inputs = tf.nest.flatten(signatures[name].structured_input_signature)
            if len(inputs) == 1 and inputs[0].dtype == tf.float32 and inputs[0].shape.rank == 4:
                self._signature, shape = signatures[name], inputs[0].shape
                break
        else:
            raise InputError(
                f"{folder} has no signature that takes float32 images. Without one there are no "
                "gradients, and any model would look robust. Evaluate the Keras model instead."
            )
        if shape[0] is not None:
            raise InputError(f"{folder} only takes batches of {shape[0]}. Export it for any size.")
        self.image_shape = tuple(shape[1:]) if shape[1:].is_fully_defined() else None
        self.weights = [v for v in self._signature.variables if v.dtype.is_floating]
        names = getattr(self._loaded, "given_class_names", None)
        self.classes = [name.decode() for name in names.numpy()] if names is not None else None

    def logits_fn(self, image_shape: tuple[int, ...], pixels: str) -> LogitsFn:
        scale = models.with_pixels(keras.layers.Identity(), pixels, image_shape)
        call = tf.function(self._scores, [tf.TensorSpec((None, *image_shape))])
        outputs = call(scale(logits.probe_images(image_shape))).numpy()
        probabilities = logits.are_probabilities(outputs)
        if outputs.min() >= 0 and outputs.max() <= 1 and not self._writes_variables(call):
            # The head is hidden inside a function call. Inlining that brings it to light.
            flat = convert_variables_to_constants_v2(
                call.get_concrete_function(), lower_control_flow=False, aggressive_inlining=True
            )
            if (behind := logits.behind_head(flat.outputs[0])) is not None:
                call, probabilities = flat.prune(flat.inputs[0], behind), False
        return lambda images: logits.as_logits(call(scale(images)), probabilities=probabilities)

    def _scores(self, images: tf.Tensor) -> tf.Tensor:
        (name,) = self._signature.structured_input_signature[1]
        outputs = self._signature(**{name: images})
        scores = {k: v for k, v in outputs.items() if v.dtype.is_floating and v.shape.rank == 2}
        if "logits" not in scores and len(scores) != 1:
            raise InputError(f"The SavedModel's outputs {list(outputs)} need one called `logits`.")
        return scores.get("logits", next(iter(scores.values())))

    @staticmethod
    def _writes_variables(call: Any) -> bool:
        library = call.get_concrete_function().graph.as_graph_def().library
        return any(n.op.startswith("Assign") for f in library.function for n in f.node_def)
