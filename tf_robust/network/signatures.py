"""Opens the signature of a SavedModel that takes float images."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tf_robust import models
from tf_robust.ground.errors import InputError
from tf_robust.network import foreign, logits, screening
from tf_robust.network.stored import Stored

_OWN_SIGNATURE = "serve_float"
"""What tf_robust calls the signature for images in [0, 1]."""


def load(folder: Path) -> Stored:
    """Loads the SavedModel in `folder`, once its graph is known to touch nothing outside it."""
    screening.check_saved_model(folder)
    try:
        loaded = tf.saved_model.load(str(folder))
    except Exception as error:  # The loader lets through whatever a damaged file causes.
        cause = str(error).strip().partition("\n")[0][:300]
        raise InputError(f"The SavedModel {folder} cannot be loaded: {cause}") from error
    key = _image_signature(loaded.signatures, folder)
    model = Signature(_Function(loaded, key), folder.name)
    names = getattr(loaded, "given_class_names", None)
    return Stored(
        model,
        models.image_shape_of(model),
        None if names is None else [name.decode() for name in names.numpy()],
        pixels="0-1" if key == _OWN_SIGNATURE else None,
    )


def _image_signature(signatures: Any, folder: Path) -> str:
    for key in sorted(signatures, key=lambda k: (k != _OWN_SIGNATURE, k != "serving_default")):
        inputs = tf.nest.flatten(signatures[key].structured_input_signature)
        if len(inputs) == 1 and inputs[0].dtype == tf.float32 and inputs[0].shape.rank in (2, 3, 4):
            if (size := inputs[0].shape[0]) is not None:
                raise InputError(f"{folder} only takes batches of {size}. Export it for any size.")
            return str(key)
    raise InputError(
        f"{folder} has no signature that takes float32 images. Without one there are no "
        "gradients, and any model would look robust. Evaluate the Keras model instead."
    )


class _Function:
    """A signature as a function from its one input to logits."""

    def __init__(self, loaded: Any, key: str) -> None:
        self._loaded, self.signature = loaded, loaded.signatures[key]
        ((self._argument, self.spec),) = self.signature.structured_input_signature[1].items()
        self._sized = functools.cache(lambda shape: _Sized(self._outputs, shape))

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        return self.sized(inputs).logits(inputs)

    def sized(self, inputs: tf.Tensor) -> "_Sized":
        if not self.spec.shape.is_compatible_with(inputs.shape):
            raise ValueError("Its signature does not allow them.")
        with tf.init_scope():
            return self._sized(tuple(inputs.shape[1:]))

    def _outputs(self, inputs: tf.Tensor) -> Any:
        return self.signature(**{self._argument: inputs})


class _Sized:
    """A signature for inputs of one shape, with its softmax or sigmoid taken off."""

    def __init__(self, outputs_fn: Callable[[tf.Tensor], Any], shape: tuple[int, ...]) -> None:
        probe = tf.reshape(
            logits.probe_images((1, 1, tf.TensorShape(shape).num_elements())), (-1, *shape)
        )
        outputs = outputs_fn(probe)
        index = logits.scores_index(outputs)
        scores = keras.tree.flatten(outputs)[index].numpy()
        self._scores = tf.function(
            lambda inputs: keras.tree.flatten(outputs_fn(inputs))[index], autograph=False
        ).get_concrete_function(tf.TensorSpec((None, *shape)))
        self._call, self._width = self._scores, scores.shape[-1]
        self._probabilities = logits.are_probabilities(scores)
        if not logits.in_unit_range(scores):
            return
        if self.flat is None:
            self._probabilities |= self._width == 1
        elif (behind := logits.behind_head(self.flat.outputs[0])) is not None:
            self._call, self._probabilities = self.flat.prune(self.flat.inputs[0], behind), False
        elif self._width == 1:
            self._probabilities = logits.is_squashed(self.flat.outputs[0])

    @functools.cached_property
    def flat(self) -> Any:
        """The function with all calls inlined, which brings its first and last steps to light.

        That turns variables into constants, so it is None for a function that changes any.
        """
        library = self._scores.graph.as_graph_def().library
        operations = {node.op for function in library.function for node in function.node_def}
        if any(
            name.startswith(("Assign", "Rng", "Stateful")) and "Call" not in name
            for name in operations
        ):
            return None
        try:
            return convert_variables_to_constants_v2(
                self._scores, lower_control_flow=False, aggressive_inlining=True
            )
        except (ValueError, tf.errors.OpError):  # As for a lookup table, or over 2 GB of weights.
            return None

    def logits(self, inputs: tf.Tensor) -> tf.Tensor:
        scores = tf.reshape(self._call(inputs), [-1, self._width])
        return logits.as_logits(scores, probabilities=self._probabilities)


class Signature(foreign.Foreign):
    """A SavedModel's signature, which returns logits whatever the SavedModel returns."""

    def __init__(self, function: _Function, name: str) -> None:
        super().__init__(function, function.signature.variables, function.spec.shape, name)
        self._sized = function.sized

    def first_features(self, inputs: tf.Tensor) -> tf.Tensor | None:
        flat = self._sized(inputs).flat
        found = None if flat is None else foreign.first_product_input(flat.inputs[0])
        if found is None or found is flat.inputs[0]:
            return None if found is None else inputs
        return flat.prune(flat.inputs[0], found)(inputs)
