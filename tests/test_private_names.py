"""The private parts of Keras and TensorFlow that tf_robust relies on.

When a new release of either fails here, the test's name says what to mend.
"""

import inspect
import re
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from tensorflow.python.framework import convert_to_constants

import tf_robust

from . import helpers


def built_adam():
    optimizer = keras.optimizers.Adam()
    optimizer.build([keras.Variable([1.0])])
    return optimizer


def keras_2_model():
    import tf_keras

    return tf_keras.Sequential([tf_keras.layers.Dense(1, input_shape=(1,))])


SOURCE = "\n".join(
    path.read_text()
    for package in Path(tf_robust.__file__).parent.iterdir()
    for path in package.rglob("*.py")
)
INTERNAL_IMPORTS = re.findall(r"^from (?:tensorflow.python|keras.src).* import \w.*", SOURCE, re.M)
OWNERS = {
    "_flatten_layers": helpers.convnet,
    "_functional": helpers.convnet,
    "_nodes_by_depth": lambda: helpers.convnet()._functional,
    "_dtype_policy": lambda: keras.layers.Dense(1),
    "_keras_history": lambda: keras.layers.Dense(1)(keras.Input((1,))),
    "_keras_logits": lambda: keras.activations.softmax(keras.ops.ones((1, 2))),
    "_get_variable_index": built_adam,
    "_momentums": built_adam,
    "_maybe_symbolic_build": keras.Model,
    "_nested_outputs": keras_2_model,
    "_run_inline_graph_optimization": lambda: convert_to_constants,
    "get_enclosing_xla_context": lambda: tf.__internal__,
}


@pytest.mark.parametrize("name", OWNERS)
def test_keras_still_has(name):
    owner = OWNERS[name]()
    assert hasattr(owner, name), f"{type(owner).__name__}.{name} is gone. Search the source for it."


@pytest.mark.parametrize("line", sorted(set(INTERNAL_IMPORTS)))
def test_an_internal_module_still_offers(line):
    exec(line, names := {})
    assert len(names) > 1


def test_keras_2_still_has_nodes_by_depth():
    assert keras_2_model()._nodes_by_depth


def test_fit_still_passes_use_cached_eval_dataset_to_evaluate():
    assert "_use_cached_eval_dataset=True" in inspect.getsource(keras.Model.fit)


def test_no_other_private_name_of_another_library_is_used():
    used = set(re.findall(r"[\w)\]]\.(_[a-z]\w*)", SOURCE))
    # Whatever we define or assign ourselves is our own.
    ours = set(re.findall(r"(?:def |^ +)(_\w+)[(:]", SOURCE, re.MULTILINE))
    for targets in re.findall(r"^ *((?:[\w.(),]+(?:: [^=\n]+)?(?:, | = ))+)", SOURCE, re.MULTILINE):
        ours |= set(re.findall(r"\b_\w+", targets))
    assert used - ours - {"_replace", "_asdict"} <= set(OWNERS)
