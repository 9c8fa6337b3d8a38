"""What `train`, `generate` and `sweep` return."""

import dataclasses
import html
from pathlib import Path
from typing import Any

import keras

from tf_robust.evaluation import Results
from tf_robust.runs.folder import RunFolder


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """A finished job. A notebook shows its report, and it can be passed in place of its folder.

    Attributes:
        folder: The run folder, which holds everything that was written.
        model: The trained network, which takes floats in [0, 1]. For `generate` it is the
            generator, and after contrastive pretraining alone it is the encoder.
        results: For `train`, the `Results` on the test images. For `generate` it is the content of
            results.json, and for `sweep` the table of all trials.
        before: After fine-tuning, the `Results` of the model as it was.
        failures: For `sweep`, a sentence on each trial that failed.
    """

    folder: Path
    model: keras.Model | None = None
    results: Any = None
    before: Results | None = None
    failures: tuple[str, ...] = ()

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})" + (f"\n{self.results}" if self.results else "")

    def _repr_html_(self) -> str | None:
        """The report, in a frame that keeps its styles apart from the notebook's."""
        if not (report := RunFolder(self.folder).report).exists():
            return None
        page = html.escape(report.read_text("utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:720px;border:0"></iframe>'
