"""What surrounds the stages of a run that starts from trained weights: a head, and a budget."""

import dataclasses

from tf_robust.ground.errors import InputError
from tf_robust.network import OpenedModel
from tf_robust.runs import weights
from tf_robust.runs.inputs import Inputs
from tf_robust.runs.settings import Experiment
from tf_robust.runs.stage import ReadyStage
from tf_robust.trainers import AdversarialTrainer
from tf_robust.trainers.budget import TradeOff, stay_within
from tf_robust.trainers.head import fit_head


class Hardening:
    """Keeps the original model of a run, which is the user's or a backbone with a fitted head."""

    def __init__(
        self, experiment: Experiment, inputs: Inputs, last: ReadyStage, *, pretrained: bool
    ) -> None:
        self._inputs, self._last, self._budget = inputs, last, experiment.max_clean_drop
        self._fits_head = experiment.fit_head and pretrained and not inputs.is_comparable
        if self._budget is None:
            return
        if not 0 <= self._budget <= 100 or 0 < self._budget < 0.1:
            raise InputError(
                f"--max_clean_drop is in points of accuracy, such as 3, and not {self._budget:g}."
            )
        if not (inputs.is_comparable or self._fits_head):
            raise InputError(
                "--max_clean_drop needs an original to compare with. Use --gin_file=finetune, with "
                "a trained --model or a pretrained backbone."
            )
        if not (isinstance(last.trainer, AdversarialTrainer) and inputs.splits.validation):
            raise InputError("--max_clean_drop needs adversarial training and validation images.")

    def begin(self) -> Inputs:
        """Fits the head if it is fresh. Returns the inputs, with the model to compare with."""
        inputs, network = self._inputs, self._inputs.network
        if self._fits_head:
            with self._last.trainer.distribute_strategy.scope():
                fit_head(network.model, inputs.splits.train)
            copy = weights.copy_of(network.model, inputs.splits.train.image_shape)
            name = f"{copy.name} with a fitted head"
            original = OpenedModel(copy, name, network.image_shape, network.classes)
            inputs = dataclasses.replace(inputs, original=original)
        self._weights = [] if self._budget is None else network.model.get_weights()
        return inputs

    def end(self) -> TradeOff | None:
        """Holds the trained model to the budget, if there is one."""
        if self._budget is None:
            return None
        trainer = self._last.trainer
        assert isinstance(trainer, AdversarialTrainer)
        return stay_within(trainer, self._weights, self._inputs.splits.validation, self._budget)
