"""The one object that decides device, precision, compilation and batch size."""

import dataclasses

import numpy as np
import tensorflow as tf

from tf_robust.ground.errors import InputError
from tf_robust.runtime import hardware


@dataclasses.dataclass(frozen=True)
class Runtime:
    """How work runs on this machine."""

    @property
    def compiles(self) -> bool:
        """Whether networks go through XLA, which slows convolutions many times on a CPU."""
        return hardware.has_gpu()

    def dtype(self, precision: str = "auto") -> tf.DType:
        """The type that convolutions run in, for "auto", "bfloat16" or "float32"."""
        if precision not in ("auto", "bfloat16", "float32"):
            raise InputError(
                f"precision must be 'auto', 'bfloat16' or 'float32', not {precision!r}."
            )
        if precision == "auto":
            return tf.bfloat16 if hardware.has_fast_bfloat16() else tf.float32
        return tf.as_dtype(precision)

    def images_at_once(self, image_shape: tuple[int, ...]) -> int:
        """How many images to run at once outside training."""
        pixels = (1 << 19) * tf.distribute.get_strategy().num_replicas_in_sync
        return int(np.clip(pixels // (image_shape[0] * image_shape[1]), 8, 4096))


def current() -> Runtime:
    return Runtime()
