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
from tf_robust.network import class_names, logits, stored
from tf_robust.network.classifier import Classifier
from tf_robust.network.convention import Convention
from tf_robust.network.logits import LogitsFn
from tf_robust.network.runner import Network
from tf_robust.network.scaling import on_unit_pixels, pixels_of


@dataclasses.dataclass(frozen=True)
class OpenedModel:
    """A model with what is known of its conventions. Make one with `OpenedModel.of`."""

    model: Any
    name: str
    image_shape: tuple[int, ...] | None
    classes: Sequence[str] | None
    pixels: str | None = "0-1"
    encoder: bool = False
    file: Path | None = None
    pixels_from: str = "saved"
    classes_from: str = "saved"
    _classifiers: dict[Any, Classifier] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def of(
        cls, model: Any, pixels: str | None = None, classes: class_names.Names | None = None
    ) -> "OpenedModel":
        if pixels not in (None, *models.SCALINGS):
            raise InputError(f"pixels must be one of {', '.join(models.SCALINGS)}, not {pixels!r}.")
        opened = model if isinstance(model, OpenedModel) else cls._open(model)
        if pixels:
            opened = dataclasses.replace(opened, pixels=pixels, pixels_from="given")
        if classes is not None:
            names = class_names.read(classes)
            opened = dataclasses.replace(opened, classes=names, classes_from="given")
        return opened

    @classmethod
    def _open(cls, model: Any) -> "OpenedModel":
        if isinstance(model, keras.Model):
            return cls(model, model.name, stored.declared_shape(model), None, None)
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"A model is a Keras model or a path, not {type(model).__name__}.")
        path = Path(model).expanduser()
        if not (path / "model.keras").exists() and (folder := _newest_saved_model(path)):
            saved = _Saved(folder)
            return cls(saved, str(model), saved.image_shape, saved.classes, None, file=folder)
        if (path / "encoder.keras").exists() and not (path / "model.keras").exists():
            path /= "encoder.keras"
        found = stored.load(path := keras_file(path))
        shape, classes = found.image_shape, found.classes
        return cls(found.model, str(model), shape, classes, found.pixels, found.encoder, path)

    @property
    def convention(self) -> Convention:
        """The pixels and the classes, and where each came from."""
        source = self.pixels_from if self.pixels else "assumed"
        return Convention(self.pixels or "0-1", source, self.classes, self.classes_from)

    def settled(self, pool: Pool | None, *, for_training: bool = False) -> "OpenedModel":
        """This model with its conventions decided, by the images of `pool` if there are any."""
        opened, shape = self, self.image_shape if pool is None else pool.image_shape
        if shape and not self.pixels and isinstance(self.model, keras.Model):
            pixels = pixels_of(self.model, shape)
            source = "assumed" if pixels == "0-1" else "layers"
            opened = dataclasses.replace(opened, pixels=pixels, pixels_from=source)
        if pool is None or pool.labels is None or self.encoder or self.classes:
            return opened
        classes = opened.aligned(pool).classes
        return dataclasses.replace(opened, classes=classes, classes_from="assumed")

    def aligned(self, pool: Pool) -> Pool:
        """`pool` with its labels numbered as the outputs of this settled model are."""
        return pool.aligned(self.classifier(pool.image_shape).class_count, self.classes)

    def classifier(self, image_shape: tuple[int, ...]) -> Classifier:
        """The model as a function from [0, 1] images to logits. It is only made once."""
        key = (id(self.model), self.pixels, tuple(image_shape), tf.distribute.get_strategy())
        if key not in self._classifiers:
            self._classifiers[key] = self._classifier(tuple(image_shape))
        return self._classifiers[key]

    def as_keras(self, image_shape: tuple[int, ...]) -> keras.Model:
        """A Keras 3 model from [0, 1] images to one tensor, for training."""
        if not isinstance(self.model, keras.Model):
            raise InputError(f"{self.name} is a SavedModel, which cannot be trained.")
        return on_unit_pixels(self.model, self.pixels, image_shape)

    def _classifier(self, image_shape: tuple[int, ...]) -> Classifier:
        if isinstance(self.model, _Saved):
            function = self.model.logits_fn(image_shape, self.pixels or "0-1")
            return Classifier(function, lambda: function, image_shape, self.model.weights)
        network = Network(self.as_keras(image_shape), image_shape)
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
