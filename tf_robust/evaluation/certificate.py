"""What randomised smoothing proved about a set of images."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from tf_robust.evaluation.paired import interval
from tf_robust.evaluation.sequential import Looks


@dataclasses.dataclass(frozen=True)
class Certificate:
    """Bounds from both sides on each image's distance to an error of the smoothed classifier.

    Attributes:
        looks: The noise, the failure probability and the radii that were asked for.
        radius: The ℓ2 radius that is proved, or 0 where the answer is wrong or is an abstention.
        draws: How many noisy copies of the image were counted.
        broken_at: The distance of the nearest adversarial example that was found, or infinity. It
            is None if no attack ran.
    """

    looks: Looks
    radius: np.ndarray
    draws: np.ndarray
    broken_at: np.ndarray | None

    @property
    def headline(self) -> float:
        """The radius nearest to twice sigma, with which reports lead."""
        return min(self.looks.radii, key=lambda radius: abs(radius - 2 * self.looks.sigma))

    @staticmethod
    def name(radius: float) -> str:
        """What tables call the certified accuracy at `radius`."""
        return f"ℓ2 {radius:g}, certified"

    def certified(self, radius: float) -> np.ndarray:
        """Which images are proved to be classified correctly within `radius`."""
        return np.asarray((self.radius >= radius) & (self.radius > 0))

    def unbroken(self, radius: float) -> np.ndarray | None:
        """Which images the attack did not break within `radius`, if it ran."""
        return None if self.broken_at is None else self.broken_at > radius * (1 + 1e-4)

    def tests(self) -> Iterator[tuple[str, str, np.ndarray]]:
        """The name, the method and the successes of each row that it adds to the summary."""
        for radius in self.looks.radii:
            yield self.name(radius), "proved, so at least", self.certified(radius)
            if (unbroken := self.unbroken(radius)) is not None:
                yield f"ℓ2 {radius:g}, attacked", "PGD on the vote, so at most", unbroken

    @property
    def statement(self) -> str:
        """What the guarantee covers, and how it can fail."""
        return (
            "The guarantee is for the smoothed classifier, which answers with the class that the "
            f"model gives most often under Gaussian noise of sigma {self.looks.sigma:g}. It is not "
            "for the model alone. Each image's certificate is wrong with a probability of at most "
            f"{self.looks.alpha:g}."
        )

    def to_dict(self) -> dict[str, Any]:
        """Its entries in `results.json`."""
        looks, rows = self.looks, []
        for radius in looks.radii:
            hits, unbroken = self.certified(radius), self.unbroken(radius)
            rows.append(
                {
                    "radius": radius,
                    "certified_accuracy": float(hits.mean()),
                    "interval": interval(hits),
                    "attacked_accuracy": None if unbroken is None else float(unbroken.mean()),
                }
            )
        return {
            "certified": {f"{row['radius']:g}": row["certified_accuracy"] for row in rows},
            "certificate": {
                "sigma": looks.sigma,
                "alpha": looks.alpha,
                "draws": looks.draws,
                "mean_draws": float(self.draws.mean()),
                "mean_radius": float(self.radius.mean()),
                "radii": rows,
            },
        }

    def per_image(self) -> dict[str, np.ndarray]:
        """Its arrays in `examples.npz`."""
        attacked = {} if self.broken_at is None else {"broken_at": self.broken_at}
        return {"radius": self.radius, "draws": self.draws, **attacked}
