"""Keeps an image from going through a network alone, on CPUs where that is very slow.

For a batch of one, TensorFlow hands oneDNN its kernels in a layout that the AVX2 code cannot read.
oneDNN then runs its reference convolution, which takes about 400 times as long.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_robust.runtime import hardware


def never_alone(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`function` of independent examples, which gets a lone one twice where it matters.

    It takes and returns a tensor, or a nest of them, with a row for each example.
    """
    if not hardware.has_avx2_alone():
        return function

    def paired(inputs: Any) -> Any:
        first = tf.nest.flatten(inputs)[0]
        if first.shape[0] not in (1, None):
            return function(inputs)
        count = first.shape[0] or tf.shape(first)[0]
        spare = first.shape[0] or tf.cast(count == 1, tf.int32)
        results = function(tf.nest.map_structure(lambda x: tf.concat([x, x[:spare]], 0), inputs))
        return tf.nest.map_structure(lambda rows: rows[:count], results)

    return paired
