"""Arithmetic across the replicas of a distribution strategy. With one replica it costs nothing."""

import keras
import tensorflow as tf

from tf_robust.runtime import cluster


def replica_id() -> tf.Tensor:
    return tf.distribute.get_replica_context().replica_id_in_sync_group


def share_of_mean(losses: tf.Tensor) -> tf.Tensor:
    """This replica's part of the mean over all of them, whose gradients are then summed.

    The examples are counted, because a last batch is not split evenly.
    """
    (count,) = total([tf.cast(tf.size(losses), tf.float32)])
    return tf.reduce_sum(losses) / count


def total(values: list[tf.Tensor]) -> list[tf.Tensor]:
    """The sum of each value over all replicas."""
    context = tf.distribute.get_replica_context()
    values = list(map(tf.convert_to_tensor, values))
    if context.num_replicas_in_sync == 1:
        return values
    # Across workers each value needs a device, which a constant or a function's result lacks.
    return list(context.all_reduce("SUM", list(map(tf.identity, values))))


def agree_on(weights: list[keras.Variable]) -> None:
    """Gives every replica's copy of `weights` their mean, so that all hold the same model."""
    count = tf.distribute.get_replica_context().num_replicas_in_sync
    if count > 1 and weights:
        for weight, summed in zip(weights, total(weights), strict=True):
            weight.assign(summed / count)


def gather(values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The rows of all replicas, differentiably, and where this replica's rows start among them."""
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        return values, tf.constant(0)
    counts = context.all_gather(tf.shape(values, tf.int64)[:1], axis=0)
    start = tf.reduce_sum(counts[: tf.cast(replica_id(), tf.int32)])
    return context.all_gather(values, axis=0), tf.cast(start, tf.int32)


def as_log(value: tf.Tensor) -> tf.Tensor:
    """Across workers, Keras averages a log along its first axis, so it has to have one."""
    return tf.reshape(value, [1]) if cluster.has_workers(tf.distribute.get_strategy()) else value
