"""What every threat model has in common."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np


class Threat(abc.ABC):
    """A set of changes that an attacker may make to an image whose pixels lie in [0, 1].

    Attributes:
        norm: The name of its kind, as `results.json` gives it.
        epsilon: How large a change may be, in the unit that `measured` uses.
    """

    norm: ClassVar[str]
    epsilon: float

    @property
    def slug(self) -> str:
        """Its name in the names of files and arrays."""
        return f"{self.norm}_{self.epsilon:.6g}"

    @property
    def family(self) -> str:
        """The threats of one family differ only in `epsilon`, so they share their examples."""
        return self.norm

    def to_dict(self) -> dict[str, Any]:
        """The entries that describe it in a file. `from_dict` reads them back."""
        return {"norm": self.norm, "epsilon": self.epsilon}

    @abc.abstractmethod
    def check_fits(self, image_shape: Sequence[int]) -> None:
        """Refuses a threat that makes no sense for images of this shape."""

    @abc.abstractmethod
    def measured(self, images: np.ndarray, proposals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The images that an attack's `proposals` stand for, and the size of each change.

        The verifier relies on this, so it works in NumPy and shares no code with the attacks.
        """

    def rounding(self, image_shape: Sequence[int]) -> float:
        """How much float32's rounding of each pixel can add to the size of a change."""
        return 0.0
