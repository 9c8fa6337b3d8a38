"""`tf-robust export`: adds a version to a folder that TensorFlow Serving watches."""

from typing import Any

from tf_robust import data, serving
from tf_robust.cli import shared
from tf_robust.network import OpenedModel
from tf_robust.report import terminal


def run(flags: dict[str, Any]) -> None:
    with shared.model_job(flags):
        opened, images = (
            OpenedModel.of(flags["model"], flags.get("pixels"), flags.get("classes")),
            None,
        )
        if "data" in flags:
            images = data.load(
                flags["data"], opened.image_shape, columns=flags.get("columns")
            ).train
        terminal.show(str(serving.export(opened, flags["output"], images=images)))
