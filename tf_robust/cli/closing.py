"""How a `train` run ends: it saves, exports, evaluates and reports."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from tf_robust import evaluation, report, serving
from tf_robust.cli import console, past_run, shared
from tf_robust.cli.experiment import Experiment
from tf_robust.cli.inputs import Inputs
from tf_robust.cli.training import Training
from tf_robust.data import Pool, shards, splits
from tf_robust.evaluation import Results
from tf_robust.network import OpenedModel, stored
from tf_robust.runtime import cluster
from tf_robust.serving.saved_model import versions
from tf_robust.trainers import MEADA

_WORSE = (
    "The model that you brought scored higher under attack than this one. Before serving it, try "
    "more --epochs, a smaller --epsilon or a lower Stage.learning_rate."
)
_MAY_HAVE_SEEN = (
    "The test images were drawn from --data. If the model that you brought was trained on those "
    "too, both its scores and the new ones are too high. Give --test_data that it has never seen."
)

_log = logging.getLogger(__name__)


def finish(
    experiment: Experiment,
    inputs: Inputs,
    trainings: Sequence[Training],
    classifier: keras.Model,
    workdir: Path,
) -> None:
    """Every worker evaluates, and the chief writes."""
    network, test, served = inputs.network, inputs.splits.test, workdir / "saved_model"
    opened = OpenedModel(
        classifier, f"{classifier.name} ({workdir})", network.image_shape, network.classes
    )
    # Saving happens outside the strategy, whose scope would wait for the other workers.
    strategy = trainings[0].trainer.distribute_strategy
    if cluster.is_chief():
        stored.save(dataclasses.replace(network, model=classifier), workdir / "model.keras")
        shards.record_seen(workdir, splits.compared(inputs.splits.train))
        if not versions(served):
            serving.export(opened, served, images=test)

    def measure(title: str, opened: OpenedModel, images: Pool | None, **options: Any) -> Results:
        with strategy.scope(), console.progress(title) as tell:
            return evaluation.evaluate(
                opened,
                images,
                threats=experiment.threats or (),
                suite=experiment.suite,
                limit=experiment.limit,
                seed=experiment.seed,
                progress_folder=shared.progress_folder(workdir),
                on_progress=tell,
                **options,
            )

    further = {"shifts": inputs.shifts, "corruptions": experiment.corruptions}
    results = measure("Evaluate", opened, test, distances=shared.CURVE_IMAGES, **further)
    before = on_proxy = None
    if inputs.original:
        with strategy.scope():
            original = OpenedModel.of(inputs.original, inputs.pixels)
        original = dataclasses.replace(original, classes=network.classes)
        before = measure("Evaluate the original", original, test, **further)
        if results.robust_accuracy < before.robust_accuracy:
            results.warnings.append(_WORSE)
        if inputs.splits.test_is_drawn:
            results.warnings.append(_MAY_HAVE_SEEN)
    if inputs.proxy_test:
        on_proxy = measure("Evaluate on the proxy", opened, inputs.proxy_test)
    if not cluster.is_chief():
        return
    extra = [
        report.generated_gallery(trainer.pool, len(trainer.rounds_after), results.classes)
        for trainer in (training.trainer for training in trainings)
        if isinstance(trainer, MEADA)
    ]
    histories = {training.name: training.history for training in trainings}
    past_run.write_histories(workdir, histories)
    report.write_report(
        results, workdir, before=before, on_proxy=on_proxy, histories=histories, extra=extra
    )
    shared.conclude(results, workdir, before)
    _log.info("SavedModel: %s", served / str(max(versions(served))))
