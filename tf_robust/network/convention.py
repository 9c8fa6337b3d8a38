"""What a model expects of its images and means by its outputs, and how we know."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tf_robust.ground.errors import spelled

_PIXELS = {
    "0-1": "pixels from 0 to 1",
    "0-255": "pixels from 0 to 255",
    "signed": "pixels from -1 to 1",
    "imagenet": "pixels standardised by ImageNet's mean and deviation",
    "caffe": "BGR pixels from 0 to 255 less ImageNet's mean",
    "bgr": "BGR pixels from 0 to 1",
    "bgr-0-255": "BGR pixels from 0 to 255",
    "bgr-signed": "BGR pixels from -1 to 1",
    "bgr-imagenet": "BGR pixels standardised by ImageNet's mean and deviation",
}
_REASONS = {
    "given": "as given",
    "saved": "as tf_robust saved it",
    "preprocessor": "as its own preprocessor expects",
    "teachable": "as Teachable Machine's models do",
    "layers": "as inferred from how its first layers scale them",
    "outputs": "as inferred from the size of its outputs",
    "measured": "as measured on labelled images",
    "assumed": "by assumption",
    "file": "as the labels.txt beside it says",
}
_NAMES_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Convention:
    """How images are given to a model, and how its outputs are read. `str()` says so in words.

    Attributes:
        pixels: What the model expects, as a key of `models.SCALINGS`.
        pixels_from: "given", "saved", "preprocessor", "teachable", "layers", "outputs",
            "measured" or "assumed".
        classes: The names of its outputs in order, or None if they only have numbers.
        classes_from: "given", "saved", "file", "measured" or "assumed".
        warnings: Doubts about this convention that the user should read.
    """

    pixels: str
    pixels_from: str
    classes: Sequence[str] | None
    classes_from: str
    warnings: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        return spelled(self._summary(" (--pixels overrules this)", " (--classes overrules this)"))

    def to_dict(self) -> dict[str, Any]:
        """The entry for results.json."""
        return {
            "pixels": self.pixels,
            "pixels_from": self.pixels_from,
            "classes": None if self.classes is None else list(self.classes),
            "classes_from": self.classes_from,
            "summary": self._summary(),
        }

    def _summary(self, pixels_hint: str = "", classes_hint: str = "") -> str:
        pixels = f"The model takes {_PIXELS[self.pixels]}, {_REASONS[self.pixels_from]}"
        pixels += pixels_hint if self.pixels_from in ("assumed", "layers", "outputs") else ""
        if self.classes is None:
            return f"{pixels}. Its classes go by the numbers of its outputs."
        classes = f"Its outputs are {listed(self.classes)} in order, {_REASONS[self.classes_from]}"
        return f"{pixels}. {classes}{classes_hint if self.classes_from == 'assumed' else ''}."


def listed(names: Sequence[str]) -> str:
    """The first few of `names`, for a message."""
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
