"""`tf-robust export`: writes a model for serving or for a phone."""

from typing import Any

from tf_robust.cli import shared
from tf_robust.report import terminal
from tf_robust.runs.exporting import export

_SAME_NAMES = ("format", "quantize", "sigma", "draws", "pixels", "classes", "columns")


def run(flags: dict[str, Any]) -> None:
    with shared.model_job(flags):
        options = {name: flags.get(name) for name in _SAME_NAMES}
        terminal.show(
            str(export(flags["model"], flags["output"], images=flags.get("data"), **options))
        )
