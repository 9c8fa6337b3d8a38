"""Takes a classifier apart into its encoder and its last dense layer, and puts one together."""

import keras
from keras import layers

_POOLINGS = {3: layers.GlobalAveragePooling1D, 4: layers.GlobalAveragePooling2D}


def last_dense(model: keras.Model) -> keras.Layer:
    """The layer that makes the logits, at any depth. Its input is the model's features."""
    layer = _last_weighted(model)
    if not hasattr(layer, "units"):
        raise ValueError(f"The model {model.name!r} does not end in a dense layer.")
    return layer


def encoder_of(model: keras.Model) -> keras.Model:
    """The layers before the last dense one, sharing their weights with `model`."""
    return _before(last_dense(model), model)


def with_head(encoder: keras.Model, classes: int) -> keras.Model:
    """`encoder` followed by a fresh dense layer of logits. Maps and tokens are averaged first."""
    graph = _graph_of(encoder)
    features = graph.outputs[0]
    if pooling := _POOLINGS.get(len(features.shape)):
        features = pooling(name="new_pooling")(features)
    logits = layers.Dense(classes, name="new_logits")(features)
    return keras.Model(graph.inputs[0], logits, name=encoder.name.removesuffix("_encoder"))


def with_new_head(model: keras.Model, classes: int) -> keras.Model:
    """Replaces the layer that makes the logits. A backbone without one gains it."""
    last = _last_weighted(model)
    # MobileNet's is a convolution, on maps that have been pooled to one pixel.
    pooled = isinstance(last, layers.Conv2D) and last.input.shape[1:3] == (1, 1) and last.use_bias
    return with_head(_before(last, model) if pooled or hasattr(last, "units") else model, classes)


def projector(hidden: int = 2048, width: int = 128) -> keras.Model:
    """What contrastive learning puts between the features and its loss."""
    return keras.Sequential([layers.Flatten(), layers.Dense(hidden, "relu"), layers.Dense(width)])


def _last_weighted(model: keras.Model) -> keras.Layer | None:
    for layer in reversed(model.layers):
        if hasattr(layer, "units"):
            return layer
        if layer.weights and not isinstance(layer, layers.BatchNormalization):
            return _last_weighted(layer) if isinstance(layer, keras.Model) else layer
    return None


def _before(head: keras.Layer, model: keras.Model) -> keras.Model:
    graph = _graph_of(model)
    owner = next(layer for layer in model.layers if head in (layer, *layer._flatten_layers()))
    # A layer that several models share has an input in each.
    nodes = (node for level in graph._nodes_by_depth.values() for node in level)
    (features,) = next(node for node in nodes if node.operation is owner).input_tensors
    if owner is not head:
        features = _before(head, owner)(features)
    return keras.Model(graph.inputs[0], features, name=f"{model.name}_encoder")


def _graph_of(model: keras.Model) -> keras.Model:
    if not getattr(model, "inputs", None):
        raise ValueError(f"The subclassed model {model.name!r} cannot have its head changed.")
    return model._functional if isinstance(model, keras.Sequential) else model
