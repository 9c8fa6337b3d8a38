"""Takes a classifier apart into its encoder and its last dense layer, and puts one together."""

import keras
from keras import layers


def last_dense(model: keras.Model) -> keras.Layer:
    """The layer that makes the logits, at any depth. Its input is the model's features."""
    for layer in reversed(model.layers):
        if hasattr(layer, "units"):
            return layer
        if isinstance(layer, keras.Model) and layer.weights:
            return last_dense(layer)
        if layer.trainable_weights and not isinstance(layer, layers.BatchNormalization):
            break
    raise ValueError(f"The model {model.name!r} does not end in a dense layer.")


def encoder_of(model: keras.Model) -> keras.Model:
    """The layers before the last dense one, sharing their weights with `model`."""
    head = last_dense(model)
    if not getattr(model, "inputs", None):
        raise ValueError(
            f"The subclassed model {model.name!r} cannot be cut before its last layer."
        )
    owner = next(layer for layer in model.layers if head in (layer, *layer._flatten_layers()))
    # A layer that several models share has an input in each.
    graph = model._functional if isinstance(model, keras.Sequential) else model
    nodes = (node for level in graph._nodes_by_depth.values() for node in level)
    (features,) = next(node for node in nodes if node.operation is owner).input_tensors
    if owner is not head:
        features = encoder_of(owner)(features)
    return keras.Model(graph.inputs[0], features, name=f"{model.name}_encoder")


def with_head(encoder: keras.Model, classes: int) -> keras.Model:
    """`encoder` followed by a fresh dense layer of logits."""
    logits = layers.Dense(classes, name="new_logits")(encoder.outputs[0])
    return keras.Model(encoder.inputs[0], logits, name=encoder.name.removesuffix("_encoder"))


def projector(hidden: int = 2048, width: int = 128) -> keras.Model:
    """What contrastive learning puts between the features and its loss."""
    return keras.Sequential([layers.Flatten(), layers.Dense(hidden, "relu"), layers.Dense(width)])
