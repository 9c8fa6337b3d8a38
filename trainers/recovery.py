"""Recovery from catastrophic overfitting, in which a model learns to fool a short attack only."""

import logging
from typing import Any

import keras
import numpy as np
import scipy.special

from tf_robust.attacks.pgd import PGD
from tf_robust.attacks.training import as_attack, parts
from tf_robust.trainers.fitting import State

SAFE_STEPS = 7
"""An attack this long is not watched, and recovery stops at it."""

_GAP = 0.25
_log = logging.getLogger(__name__)


class Recovery(keras.callbacks.Callback):  # type: ignore[misc]
    """On a collapse, goes back to the best weights, and on with an attack about twice as long.

    Schedules run on, so training takes no more steps than planned.
    """

    def __init__(self) -> None:
        super().__init__()
        self._best: State = {}
        self._steps = 0

    def on_train_begin(self, logs: Any = None) -> None:
        if self._steps > self._shortest():
            self._strengthen()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        trainer = self.model
        # During a ramp, training meets a smaller ε than validation does.
        ramping = trainer.ramp and trainer.clock.progress() <= trainer.ramp.share
        if "val_robust_accuracy" not in logs or ramping or self._shortest() >= SAFE_STEPS:
            return
        score, best = logs["val_robust_accuracy"], float(self._best.get("score", 0))
        if has_collapsed(logs["robust_accuracy"], score, best, trainer.scores.count()):
            self._steps = min(2 * self._shortest() + 1, SAFE_STEPS)
            _log.warning(
                "Catastrophic overfitting in epoch %d: %.0f%% under the training attack, but "
                "%.0f%% under PGD-20. Training goes on from the best weights, with PGD-%d.",
                *(epoch + 1, 100 * logs["robust_accuracy"], 100 * score, self._steps),
            )
            if self._best:
                trainer.go_on_from([self._best[str(i)] for i in range(len(trainer.weights))])
            self._strengthen()
        elif score >= best:
            weights = {str(index): weight for index, weight in enumerate(trainer.get_weights())}
            self._best = {"score": np.array(score), **weights}

    def on_train_end(self, logs: Any = None) -> None:
        self._best = {}

    def get_state(self) -> State:
        return {**self._best, "steps": np.array(self._steps)}

    def set_state(self, state: State) -> None:
        self._best = dict(state)
        self._steps = int(self._best.pop("steps", 0))

    def _shortest(self) -> int:
        """The steps of the trainer's shortest PGD. Other attacks are not watched."""
        steps = [part.steps for part in parts(self.model.attack) if isinstance(part, PGD)]
        return min(steps, default=SAFE_STEPS)

    def _strengthen(self) -> None:
        self.model.attack = as_attack(
            [
                PGD(part.threat, self._steps)
                if isinstance(part, PGD) and part.steps < self._steps
                else part
                for part in parts(self.model.attack)
            ]
        )
        self.model.make_train_function(force=True)


def has_collapsed(own: float, validated: float, best: float, count: int) -> bool:
    """Whether accuracy on `count` validation images is clearly under half of what it should be.

    It should reach the `best` so far, and a quarter of the accuracy under training's `own` attack.
    """
    expected = max(best, own / 4)
    unlikely = scipy.special.bdtr(round(validated * count), count, expected) < 1e-3
    return bool(own - validated > _GAP and validated < expected / 2 and unlikely)
