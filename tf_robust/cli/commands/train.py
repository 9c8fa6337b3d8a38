"""`tf-robust train`: from data to a trained, evaluated and exported model."""

import dataclasses
import logging
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gin
import keras

from tf_robust import models
from tf_robust.cli import bindings, closing, past_run, registry, run_folder, shared
from tf_robust.cli.experiment import Experiment, Stage
from tf_robust.cli.inputs import Inputs, open_inputs
from tf_robust.cli.training import Training
from tf_robust.data import Pool
from tf_robust.evaluation import corrupted
from tf_robust.evaluation.suite_run import check_suite
from tf_robust.ground.errors import InputError
from tf_robust.network import stored
from tf_robust.runtime import cluster

DEFAULT_CONFIG = "speedrun"

_FREE = tuple(
    f"Experiment.{name}"
    for name in ("data", "test_data", "proxy", "threats", "suite", "limit", "shifts", "corruptions")
) + ("Stage.data", "Stage.checkpoint_minutes")
"""Bindings that may change between a run and its resumption. Digests stand for the data."""

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    """Everything that a `train` command will do, built and checked, with nothing written yet."""

    experiment: Experiment
    inputs: Inputs
    trainings: list[Training]
    classifier: keras.Model
    config: str


def run(options: SimpleNamespace) -> None:
    workdir = Path(options.workdir)
    with shared.devices() as strategy:
        with strategy.scope():
            built = build(options)
        splits = built.inputs.splits
        pools: dict[str, list[Pool | None]] = {
            "training data": [splits.train, *(t.pool for t in built.trainings if t.stage.data)]
        }
        pools |= {"validation data": [splits.validation], "proxy": [*built.inputs.proxies]}
        identity = {
            name: [pool.digest() for pool in group if pool] for name, group in pools.items()
        }
        notes = past_run.notes(built.experiment, splits)
        with run_folder.claim(
            workdir, "train", identity, config=built.config, free=_FREE, notes=notes
        ):
            _log.info("%s", _opening_line(built))
            for training in built.trainings:
                training.run()
                if training.stage.trains == "encoder" and cluster.is_chief():
                    _save_encoder(built, training, workdir)
            if built.trainings[-1].trainer.classifies:
                closing.finish(
                    built.experiment, built.inputs, built.trainings, built.classifier, workdir
                )
            elif cluster.is_chief():
                _log.info(
                    "The encoder is %s. Pass this folder as --model to give it a head.",
                    workdir / "encoder.keras",
                )


def build(options: SimpleNamespace) -> Run:
    if not options.gin_file:
        _log.info("No --gin_file was given, so this uses the bundled %r.", DEFAULT_CONFIG)
    parsed = parse_config(options)
    with bindings.explained("The config cannot be built"):
        experiment = Experiment()
        if experiment.model == "unet":
            raise InputError("This config trains a generator. Give it to `tf-robust generate`.")
        if experiment.threats is None or options.epsilon:
            experiment.threats = [gin.get_configurable(registry.threat)()]
        check_suite(experiment.suite)
        keras.utils.set_random_seed(experiment.seed)
        inputs = open_inputs(experiment)
        bindings.record(Experiment, pixels=inputs.pixels)
        model, trainings = inputs.network.model, list[Training]()
        projector = None
        for name in experiment.stages or [""]:
            with gin.config_scope(name or None):
                trainings.append(
                    Training(
                        name or "train",
                        Stage(),
                        model,
                        inputs.splits,
                        workdir=Path(options.workdir),
                        seed=experiment.seed,
                        proxies=inputs.proxies,
                        pretrained=inputs.pretrained,
                        projector=projector,
                    )
                )
            projector = getattr(trainings[-1].trainer, "projector", projector)
        classifier = experiment.smoothing(model) if experiment.smoothing else model
    if test := inputs.splits.test:
        corrupted.open_sets(experiment.corruptions, test, experiment.limit, experiment.seed)
        for threat in experiment.threats or ():
            threat.check_fits(test.image_shape)
    return Run(experiment, inputs, trainings, classifier, parsed.operative())


def parse_config(options: SimpleNamespace) -> bindings.Bindings:
    return bindings.Bindings(
        options.gin_file or [DEFAULT_CONFIG], options.gin_param or [], flag_bindings(options)
    )


def flag_bindings(options: SimpleNamespace) -> dict[str, Any]:
    if len(options.norm or ()) > 1 or len(options.epsilon or ()) > 1:
        raise InputError("Training takes one --norm and one --epsilon. `evaluate` takes several.")
    if options.norm and options.norm[0].lower() != "linf" and not options.epsilon:
        raise InputError(
            f"--norm={options.norm[0]} needs an --epsilon, such as 0.5 for l2 or 12 for l1."
        )
    return {
        **shared.data_flags(options),
        "Experiment.proxy": shared.absolute(options.proxy),
        "Experiment.model": options.model
        if options.model in models.ZOO
        else shared.absolute(options.model),
        "Experiment.pixels": options.pixels,
        "Experiment.new_head": options.new_head,
        "Experiment.suite": options.suite,
        "Experiment.limit": options.limit,
        "Experiment.shifts": shared.absolute(options.shift),
        "Experiment.corruptions": shared.corruptions(options),
        "Stage.balance_classes": options.balance_classes,
        "threat.norm": options.norm and options.norm[0],
        "threat.epsilon": options.epsilon and options.epsilon[0],
    }


def _opening_line(built: Run) -> str:
    splits, model = built.inputs.splits, built.inputs.network.model
    size = "×".join(map(str, splits.train.image_shape))
    pixels = "" if built.inputs.pixels == "0-1" else f", for {built.inputs.pixels} pixels"
    return (
        f"Training {model.name} ({model.count_params():,} weights{pixels}) on "
        f"{len(splits.train):,} images of {size}, with {len(splits.validation or ()):,} for "
        f"validation and {len(splits.test or ()):,} for testing."
    )


def _save_encoder(built: Run, training: Training, workdir: Path) -> None:
    shape = built.inputs.network.image_shape
    stored.save(
        stored.Stored(training.trainer.model, shape, encoder=True), workdir / "encoder.keras"
    )
    embedder = training.trainer.network.model
    stored.save(stored.Stored(embedder, shape, encoder=True), workdir / "embedder.keras")
