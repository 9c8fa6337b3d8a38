"""`tf-robust export`: adds a version to a folder that TensorFlow Serving watches."""

from types import SimpleNamespace

from tf_robust import data, serving
from tf_robust.cli import bindings, console
from tf_robust.network import OpenedModel


def run(options: SimpleNamespace) -> None:
    bindings.Bindings([], options.gin_param or [], {}).operative()
    opened = OpenedModel.of(options.model, options.pixels)
    images = classes = None
    if options.data:
        images = data.load(options.data, opened.image_shape).train
        count = opened.classifier(images.image_shape).class_count
        classes = images.aligned(count, opened.classes).classes
    console.show(str(serving.export(opened, options.output, classes=classes, images=images)))
