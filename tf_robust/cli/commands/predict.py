"""`tf-robust predict`: classifies image files."""

from typing import Any

from tf_robust.cli import shared
from tf_robust.data.listing import readable
from tf_robust.ground import files
from tf_robust.runs.predicting import predict


def run(flags: dict[str, Any]) -> None:
    with shared.model_job(flags):
        options = {name: flags.get(name) for name in ("pixels", "classes")}
        for row, found in enumerate(predict(flags["model"], flags["paths"], **options)):
            headings = [] if row else [("file", "class", "probability")]
            cells = readable(str(found.file)), found.class_name, f"{found.probability:.4f}"
            print(files.as_csv([*headings, cells]), end="")
