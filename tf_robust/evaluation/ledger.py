"""The one place where adversarial examples are verified and counted."""

from collections.abc import Sequence

import numpy as np

from tf_robust.network import Classifier
from tf_robust.threats import Threat

MISCLASSIFIED = "misclassified"
"""Stands for an attack's name where an image needed none."""

_STOCHASTIC_DRAWS = 5


class Ledger:
    """For each of some images, the nearest verified adversarial example in one norm.

    An attack only ever proposes. An image counts as broken at a radius when a proposal lies in the
    pixel box and within that radius, measured in float64, and the model itself misclassifies it
    in float32. Every radius reads the same examples, so a larger one can never score higher.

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
    ) -> None:
        self.classifier = classifier
        self.threats = threats
        self.images = images
        self.labels = labels
        self.distance = np.where(predictions == labels, np.inf, 0.0)
        self.adversarial = images.copy()
        self.prediction = predictions.copy()
        self.broken_by = np.full((len(threats), len(labels)), "", "U64")
        self.broken_by[:, predictions != labels] = MISCLASSIFIED

    def within(
        self, radius: float | np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Which of `rows` are broken at `radius`, allowing for float32's rounding of each pixel."""
        rounding = 2.0**-23 * self.threats[0].diameter(self.images.shape[1:])
        return np.asarray(self.distance[rows] <= radius * (1 + 1e-5) + rounding)

    def survivors(self, threat: Threat) -> np.ndarray:
        return np.flatnonzero(~self.within(threat.epsilon))

    def submit(self, rows: np.ndarray, proposals: np.ndarray, attack: str) -> np.ndarray:
        """Records the `proposals` that hold up, and returns which of them were misclassified."""
        flat = proposals.reshape(len(rows), -1)
        proposals = flat.reshape(-1, *self.images.shape[1:])
        in_box = (flat.min(1) >= 0) & (flat.max(1) <= 1)
        moves = flat.astype(np.float64) - self.images[rows].reshape(flat.shape)
        distance = np.linalg.norm(moves, self.threats[0].order, axis=1)
        prediction = self.labels[rows]
        # A stochastic model has to withstand several draws, which errs on the side of caution.
        for _ in range(_STOCHASTIC_DRAWS if self.classifier.stochastic else 1):
            logits = self.classifier.logits(proposals)
            answer = np.where(np.isnan(logits).any(1), -1, logits.argmax(1))
            prediction = np.where(prediction == self.labels[rows], answer, prediction)
        wrong: np.ndarray = in_box & (prediction != self.labels[rows])
        for index in np.flatnonzero(wrong):
            if distance[index] < self.distance[row := rows[index]]:
                self.distance[row], self.prediction[row] = distance[index], prediction[index]
                self.adversarial[row] = proposals[index]
        for names, threat in zip(self.broken_by, self.threats, strict=True):
            names[(names == "") & self.within(threat.epsilon)] = attack
        return wrong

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
