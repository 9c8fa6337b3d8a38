"""What the machine is good at, which decides the default precision and compilation."""

import functools
import os
from pathlib import Path

import tensorflow as tf


def has_gpu() -> bool:
    """Whether networks should go through XLA, which slows convolutions many times on a CPU."""
    return bool(tf.config.get_visible_devices("GPU"))


@functools.cache
def has_fast_bfloat16() -> bool:
    if gpus := tf.config.get_visible_devices("GPU"):
        details = map(tf.config.experimental.get_device_details, gpus)
        return all(gpu.get("compute_capability", (0, 0)) >= (8, 0) for gpu in details)
    cpu = Path("/proc/cpuinfo")
    if os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0" or not cpu.exists():
        return False
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(cpu.read_text().split())
