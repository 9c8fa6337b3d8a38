"""What an evaluation found, for programs and for people."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tf_robust.evaluation.ledger import MISCLASSIFIED
from tf_robust.threats import Threat

UNKNOWN = "unknown"
"""Stands in a table for a robust accuracy that no attack could establish."""


class Headline(NamedTuple):
    """One row of the summary. `accuracy` is None if it is unknown."""

    test: str
    method: str
    accuracy: float | None
    interval: tuple[float, float] | None
    images: int | None


def interval(successes: np.ndarray) -> tuple[float, float]:
    """The exact 95% confidence interval (Clopper–Pearson) for the mean of boolean `successes`."""
    count, hits = len(successes), int(successes.sum())
    low = scipy.special.betaincinv(hits, count - hits + 1, 0.025) if hits else 0.0
    high = scipy.special.betaincinv(hits + 1, count - hits, 0.975) if hits < count else 1.0
    return float(low), float(high)


@dataclasses.dataclass(frozen=True)
class Example:
    """One broken image, for the report's gallery."""

    row: int
    image: np.ndarray
    adversarial: np.ndarray
    prediction: int
    distance: float


@dataclasses.dataclass(frozen=True)
class ThreatResult:
    """The outcome of one suite at one radius.

    Attributes:
        attack: What ran, in words, such as "AutoAttack".
        broken_by: For each image, the first attack that broke it, or "" if none did.
        transfers: For each source model, the accuracy on the examples crafted there.
        adversarial: If asked for, each image's adversarial example, or itself if it has none.
        holds_in_8_bits: With those, whether each is an 8-bit image that fools the model.
        gradient_fault: What the audit found wrong with the model's own gradient, or "".
        trusted: Whether any attack had a gradient that the audit could confirm.
    """

    threat: Threat
    suite: str
    attack: str
    broken_by: np.ndarray
    transfers: dict[str, float] = dataclasses.field(default_factory=dict)
    gallery: list[Example] = dataclasses.field(default_factory=list)
    adversarial: np.ndarray | None = None
    holds_in_8_bits: np.ndarray | None = None
    gradient_fault: str = ""
    trusted: bool = True

    @property
    def robust(self) -> np.ndarray:
        """Which images no attack broke."""
        return np.asarray(self.broken_by == "")

    @property
    def at_most(self) -> float:
        """The share of images that no attack broke, which the true figure cannot exceed."""
        return float(self.robust.mean())

    @property
    def known(self) -> bool:
        """False if images still stand although no attack could be trusted to break them."""
        return self.trusted or not self.robust.any()

    @property
    def robust_accuracy(self) -> float | None:
        """The share of images that withstood the attacks, or None if it is unknown."""
        return self.at_most if self.known else None

    @property
    def removed(self) -> dict[str, int]:
        """How many images each attack was the first to break, most first."""
        names, counts = np.unique(self.broken_by, return_counts=True)
        pairs = sorted(zip(names.tolist(), counts.tolist(), strict=True), key=lambda p: -p[1])
        return {name: count for name, count in pairs if name not in ("", MISCLASSIFIED)}


@dataclasses.dataclass(frozen=True)
class Results:
    """Print it for a table. Accuracies are fractions of all the images evaluated.

    Attributes:
        distances: By norm, the distance of the nearest adversarial example found for each image
            of `distance_rows`: 0 if it is misclassified, infinite if none was found.
        distance_rows: The positions of those images among all that were evaluated.
        shifts: For each other dataset, whether each of its images was classified correctly.
        corruptions: By source ("regenerated", or a published set), type and severity, the accuracy.
        paths: Each image's file, if they came from a folder.
        convention: The pixels and class order that the model was given, and how they were decided.
        left_out: The number of test images that were dropped because the model trained on them.
        notes: Facts about how the figures were made. Unlike warnings, they are usual.
    """

    model: str
    data: str
    classes: list[str]
    labels: np.ndarray
    predictions: np.ndarray
    threats: list[ThreatResult] = dataclasses.field(default_factory=list)
    distances: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    shifts: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    corruptions: dict[str, dict[str, list[float]]] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    paths: np.ndarray | None = None
    convention: dict[str, Any] = dataclasses.field(default_factory=dict)
    left_out: int = 0
    notes: list[str] = dataclasses.field(default_factory=list)
    distance_rows: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))

    @property
    def correct(self) -> np.ndarray:
        return np.asarray(self.labels == self.predictions)

    @property
    def clean_accuracy(self) -> float:
        return float(self.correct.mean())

    @property
    def robust_accuracy(self) -> float | None:
        """The share of images that withstood every threat, or None if it is unknown or untested."""
        if not self.threats or not all(result.known for result in self.threats):
            return None
        return float(np.all([result.robust for result in self.threats], axis=0).mean())

    def by_class(self, successes: np.ndarray) -> list[float | None]:
        """The mean of `successes` in each class, or None for a class without images."""
        counts = np.bincount(self.labels, minlength=len(self.classes))
        hits = np.bincount(self.labels, successes, len(self.classes))
        return [float(h / n) if n else None for h, n in zip(hits, counts, strict=True)]

    def summary(self) -> list[Headline]:
        """The rows of the table."""

        def measured(name: str, how: str, hits: np.ndarray, known: bool = True) -> Headline:
            if not known:
                return Headline(name, how, None, None, len(hits))
            return Headline(name, how, float(hits.mean()), interval(hits), len(hits))

        rows = [measured("Clean", "no attack", self.correct)]
        rows += [measured(str(t.threat), t.attack, t.robust, t.known) for t in self.threats]
        rows += [measured(name, "shifted data", hits) for name, hits in self.shifts.items()]
        for result in self.threats:
            for source, accuracy in result.transfers.items():
                how = f"black box, from {source}"
                rows.append(Headline(str(result.threat), how, accuracy, None, len(self.labels)))
        for source, table in self.corruptions.items():
            how = f"{source}: {len(table)} types × 5 severities"
            rows.append(Headline("Corruptions", how, _mean(table), None, None))
        return rows

    def table(self) -> Table:
        table = Table("Test", "Method", box=None, header_style="bold")
        for heading in ("Accuracy", "95% interval", "Images"):
            table.add_column(heading, justify="right", no_wrap=True)
        for name, how, accuracy, bounds, count in self.summary():
            spread = f"{bounds[0]:.1%} to {bounds[1]:.1%}" if bounds else ""
            figure = UNKNOWN if accuracy is None else f"{accuracy:.1%}"
            table.add_row(Text(name), Text(how), figure, spread, f"{count:,}" if count else "")
        return table

    def __str__(self) -> str:
        console = Console(width=100, color_system=None)
        with console.capture() as captured:
            console.print(self.table())
        warnings = (f"Warning: {warning}" for warning in self.warnings)
        return "\n".join([captured.get().rstrip(), *self.notes, *warnings])

    __repr__ = __str__

    def to_dict(self) -> dict[str, Any]:
        """The content of `results.json`."""
        return {
            "model": self.model,
            "data": self.data,
            "examples": len(self.labels),
            "classes": self.classes,
            "clean_accuracy": self.clean_accuracy,
            "clean_interval": interval(self.correct),
            "clean_by_class": self.by_class(self.correct),
            "threats": [self._entry(result) for result in self.threats],
            "shifts": {name: float(hits.mean()) for name, hits in self.shifts.items()},
            "corruptions": {
                source: {"mean_accuracy": _mean(table), "by_type": table}
                for source, table in self.corruptions.items()
            },
            "convention": self.convention,
            "left_out": self.left_out,
            "notes": self.notes,
            "warnings": self.warnings,
        }

    def _entry(self, result: ThreatResult) -> dict[str, Any]:
        held = result.holds_in_8_bits
        return {
            "norm": result.threat.norm,
            "epsilon": result.threat.epsilon,
            "suite": result.suite,
            "attack": result.attack,
            "robust_accuracy": result.robust_accuracy,
            "at_most": result.at_most,
            "interval": interval(result.robust) if result.known else None,
            "by_class": self.by_class(result.robust) if result.known else None,
            "removed": result.removed,
            "transfers": result.transfers,
            "gradient_fault": result.gradient_fault or None,
            "hold_in_8_bits": None if held is None else int(held.sum()),
        }

    def per_image(self) -> dict[str, np.ndarray]:
        """The content of `examples.npz`."""
        return {
            "label": self.labels,
            "prediction": self.predictions,
            **({} if self.paths is None else {"path": self.paths.astype(str)}),
            **{f"robust_{slug(t.threat)}": t.robust for t in self.threats if t.known},
            **({"distance_row": self.distance_rows} if self.distances else {}),
            **{f"distance_{norm}": values for norm, values in self.distances.items()},
        }


def slug(threat: Threat) -> str:
    return f"{threat.norm}_{threat.epsilon:.6g}"


def _mean(table: dict[str, list[float]]) -> float:
    return float(np.mean(list(table.values())))
