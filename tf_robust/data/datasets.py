"""Takes a user's own `tf.data` pipeline: pairs, triples with weights, or TFDS-style dicts."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_robust.data.pool import Pool
from tf_robust.ground.errors import InputError


def fields(element: Any) -> dict[str, tf.Tensor]:
    """A dataset's element as a dict with `image`, and maybe `label`, `weight` and `source`."""
    if isinstance(element, dict):
        if "image" not in element:
            raise InputError(f"The dataset's elements need an `image`, but have {list(element)}.")
        named = {name: element.get(name) for name in ("image", "label", "weight", "source")}
    else:
        parts = element if isinstance(element, tuple | list) else (element,)
        named = dict(zip(("image", "label", "weight"), parts, strict=False))
    return {name: value for name, value in named.items() if value is not None}


def batched(dataset: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
    """`dataset` in batches of dicts. One that is batched already keeps its batches."""
    dataset = dataset.map(lambda *parts: fields(parts if len(parts) > 1 else parts[0]))
    return dataset.batch(batch_size) if dataset.element_spec["image"].shape.rank == 3 else dataset


def first_batch(dataset: tf.data.Dataset) -> Pool:
    """The first batch of a `batched` dataset, checked as arrays are."""
    for batch in dataset.take(1).as_numpy_iterator():
        return Pool.of(batch["image"], batch.get("label"), name="the dataset")
    raise InputError("There are no images in the dataset.")


def checked(dataset: tf.data.Dataset, class_count: int | None) -> tf.data.Dataset:
    """A `batched` dataset that fails at the first batch whose pixels or labels are out of range."""
    shape = first_batch(dataset).image_shape

    def check(batch: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        images = tf.ensure_shape(batch["image"], (None, *shape))
        if images.dtype != tf.uint8:
            top = 1 if images.dtype.is_floating else 255
            images = tf.cast(images, tf.float32) / top
            inside = tf.reduce_all(tf.abs(images - 0.5) <= 0.5001)
            tf.Assert(inside, ["Pixels must be uint8, or floats in [0, 1]."])
        if class_count is None or "label" not in batch:
            return {**batch, "image": images}
        labels = batch["label"]
        if labels.shape.rank == 2:
            labels = labels[:, 0] if labels.shape[1] == 1 else tf.argmax(labels, 1)
        labels = tf.cast(labels, tf.int32)
        inside = tf.reduce_all((labels >= 0) & (labels < class_count))
        tf.Assert(inside, [f"Labels must lie between 0 and {class_count - 1}."])
        return {**batch, "image": images, "label": labels}

    return dataset.map(check)


def to_pool(dataset: tf.data.Dataset, name: str = "the dataset") -> Pool:
    """Reads a finite dataset into memory."""
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise InputError("This needs a finite dataset. Remove its .repeat().")
    batches = list(batched(dataset, 256).as_numpy_iterator())
    if not batches:
        raise InputError(f"There are no images in {name}.")
    joined = {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return Pool.of(joined["image"], joined.get("label"), name=name)


def as_pool(images: Any, labels: Any = None) -> Pool:
    """A pool from whatever a caller may pass: arrays, a pair of them, a dataset or a pool."""
    if isinstance(images, Pool):
        return images
    if isinstance(images, tf.data.Dataset):
        return to_pool(images)
    if isinstance(images, tuple) and labels is None:
        return Pool.of(*images[:2])
    return Pool.of(images, labels)
