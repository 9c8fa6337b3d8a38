"""Which devices and workers a command runs on, and how workers stay in step."""

import json
import os
from typing import Any

import numpy as np
import tensorflow as tf

from tf_robust.ground.errors import InputError


def default_strategy() -> tf.distribute.Strategy:
    """Every worker that `TF_CONFIG` names, or else every GPU. Call it before any other TF op."""
    cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
    if sum(map(len, cluster.values())) > 1:
        return tf.distribute.MultiWorkerMirroredStrategy()
    if len(tf.config.list_logical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


def is_chief() -> bool:
    """Whether this process is the one that writes files."""
    config = json.loads(os.environ.get("TF_CONFIG") or "{}")
    leader = "chief" if "chief" in config.get("cluster", {}) else "worker"
    task = config.get("task", {})
    return bool(task.get("type", leader) == leader and task.get("index", 0) == 0)


def has_workers(strategy: tf.distribute.Strategy | None = None) -> bool:
    """Whether `strategy`, or else the one in scope, spans several processes."""
    strategy = strategy or tf.distribute.get_strategy()
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def from_each_worker(strategy: tf.distribute.Strategy, value: Any) -> np.ndarray:
    """Every worker's `value` along a new first axis, the chief's first. All must call it."""
    row = np.asarray(value)[None]
    if not has_workers(strategy):
        return row
    mine = strategy.experimental_distribute_values_from_function(lambda _: tf.identity(row))
    return np.asarray(strategy.gather(mine, 0))


def require_same_progress(strategy: tf.distribute.Strategy, progress: int) -> None:
    if len(found := set(from_each_worker(strategy, progress).tolist())) > 1:
        raise InputError(
            f"The workers would resume from different places, {sorted(found)}. They must all read "
            "one --workdir, on a shared file system."
        )
