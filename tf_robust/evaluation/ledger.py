"""The one place where adversarial examples are verified and counted."""

from collections.abc import Sequence

import numpy as np

from tf_robust.network import Classifier
from tf_robust.threats import Threat

MISCLASSIFIED = "misclassified"
"""Stands for an attack's name where an image needed none."""

_STOCHASTIC_DRAWS = 5


class Ledger:
    """For each of some images, the nearest verified adversarial example in one family of threats.

    An attack only ever proposes. An image counts as broken at a radius when a proposal lies in the
    pixel box and within that radius, measured in float64, and the model itself misclassifies it
    in float32. Every radius reads the same examples, so a larger one can never score higher.

    Args:
        toward: The `labels` are classes to reach, so an example must be classified as its label.

    Attributes:
        distance: To the nearest example: 0 for an image that is wrong as it is, or else infinity.
        broken_by: For each threat and image, the first attack to break it, or "".
    """

    def __init__(
        self,
        classifier: Classifier,
        threats: Sequence[Threat],
        images: np.ndarray,
        labels: np.ndarray,
        predictions: np.ndarray,
        *,
        toward: bool = False,
    ) -> None:
        self.classifier = classifier
        self.threats = threats
        self.images = images
        self.labels = labels
        self._toward = toward
        self._draws = _STOCHASTIC_DRAWS if classifier.stochastic else 1
        fooled = (predictions == labels) == toward
        self.distance = np.where(fooled, 0.0, np.inf)
        self.adversarial = images.copy()
        self.prediction = predictions.copy()
        self.broken_by = np.full((len(threats), len(labels)), "", "U64")
        self.broken_by[:, fooled] = MISCLASSIFIED

    def within(
        self, radius: float | np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Which of `rows` are broken at `radius`."""
        return np.asarray(self.distance[rows] <= self._allowed(radius))

    def survivors(self, threat: Threat) -> np.ndarray:
        return np.flatnonzero(~self.within(threat.epsilon))

    def submit(self, rows: np.ndarray, proposals: np.ndarray, attack: str) -> np.ndarray:
        """Records the `proposals` that hold up, and returns which of them were misclassified."""
        proposals, distance = self._measured(rows, proposals)
        prediction = self.answers(rows, proposals)
        wrong = ((prediction == self.labels[rows]) == self._toward) & np.isfinite(distance)
        for index in np.flatnonzero(wrong):
            if distance[index] < self.distance[row := rows[index]]:
                self.distance[row], self.prediction[row] = distance[index], prediction[index]
                self.adversarial[row] = proposals[index]
        for names, threat in zip(self.broken_by, self.threats, strict=True):
            names[(names == "") & self.within(threat.epsilon)] = attack
        return np.asarray(wrong)

    def answers(self, rows: np.ndarray, examples: np.ndarray) -> np.ndarray:
        """The model's class for each of `examples`, or -1 where it returns NaN."""
        prediction, wrong = self.labels[rows], np.zeros(len(rows), bool)
        # A stochastic model has to withstand several draws, which errs on the side of caution.
        for _ in range(self._draws):
            logits = self.classifier.logits(examples)
            answer = np.where(np.isnan(logits).any(1), -1, logits.argmax(1))
            prediction = np.where(wrong, prediction, answer)
            wrong = (prediction == self.labels[rows]) == self._toward
        return np.asarray(prediction)

    def depth(self, rows: np.ndarray, proposals: np.ndarray, threat: Threat) -> np.ndarray:
        """The margin by which each of `proposals` fools the model, less what rounding could undo.

        It is the least of all draws, and minus infinity outside `threat`. Nothing is recorded.
        """
        examples, distance = self._measured(rows, proposals)
        depth: np.ndarray = np.where(
            distance <= self._allowed(threat.epsilon), self.margins(rows, examples), -np.inf
        )
        return depth

    def margins(self, rows: np.ndarray, examples: np.ndarray) -> np.ndarray:
        """The `depth` of `examples`, wherever they lie."""
        own = np.arange(self.classifier.class_count) == self.labels[rows, None]
        depth = np.full(len(rows), np.inf)
        for _ in range(self._draws):
            logits = self.classifier.logits(examples)
            margin = np.where(own, -np.inf, logits).max(1) - logits[own]
            margin = (-margin if self._toward else margin) - 1e-5 * np.abs(logits).max(1)
            depth = np.minimum(depth, np.where(np.isnan(margin), -np.inf, margin))
        return np.asarray(depth)

    def _measured(self, rows: np.ndarray, proposals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each proposal as an image, and its distance, which is infinite outside the pixel box."""
        examples, distance = self.threats[0].measured(self.images[rows], proposals)
        flat = examples.reshape(len(rows), -1)
        return examples, np.where((flat.min(1) >= 0) & (flat.max(1) <= 1), distance, np.inf)

    def _allowed(self, radius: float | np.ndarray) -> float | np.ndarray:
        """`radius`, with room for float32's rounding of each pixel."""
        return radius * (1 + 1e-5) + self.threats[0].rounding(self.images.shape[1:])

    def get_state(self) -> dict[str, np.ndarray]:
        touched = np.isfinite(self.distance) & (self.distance > 0)
        return {
            "distance": self.distance,
            "prediction": self.prediction,
            "broken_by": self.broken_by,
            "adversarial": self.adversarial[touched],
        }

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self.distance, self.prediction = state["distance"], state["prediction"]
        self.broken_by = state["broken_by"]
        self.adversarial[np.isfinite(self.distance) & (self.distance > 0)] = state["adversarial"]
