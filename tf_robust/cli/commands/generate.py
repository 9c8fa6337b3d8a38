"""`tf-robust generate`: trains a generator on the real images, and samples it into shards."""

import dataclasses
import logging
import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gin
import keras
import numpy as np

from tf_robust import data, report
from tf_robust.cli import bindings, console, registry, run_folder, shared  # noqa: F401
from tf_robust.cli.experiment import Experiment, Stage
from tf_robust.cli.inputs import is_builder
from tf_robust.cli.samples import SampleMaker, Samples
from tf_robust.cli.training import Training
from tf_robust.data import Pool, Splits, mixing, shards
from tf_robust.data.opening import class_count, open_splits
from tf_robust.ground import files
from tf_robust.ground.errors import InputError
from tf_robust.network import stored
from tf_robust.proxies import Sampler
from tf_robust.runtime import cluster
from tf_robust.trainers import FlowMatching

DEFAULT_CONFIG = "proxy/generator"

_FREE = (
    *("Experiment.data", "Experiment.test_data", "Experiment.proxy", "Stage.checkpoint_minutes"),
    *("Samples.count", "Samples.label_with", "Samples.scores"),
)
"""Bindings that may change between a run and its resumption. Digests stand for the files."""

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    """Everything that a `generate` command will do, built and checked, with nothing written yet.

    Attributes:
        training: None if the images come from outside, or from the generator of an earlier run.
        seen: The fingerprints of the images that the generator trains on, as far as is known.
    """

    splits: Splits
    training: Training | None
    supply: SampleMaker
    seen: np.ndarray
    config: str


def run(options: SimpleNamespace) -> None:
    workdir = Path(options.workdir)
    with shared.devices() as strategy, strategy.scope():
        built = build(options)
        train, supply = built.splits.train, built.supply
        planned = shards.plan(workdir / "samples", supply.count, train.image_shape)
        identity = {"training data": train.digest(), **supply.identity()}
        with run_folder.claim(workdir, "generate", identity, config=built.config, free=_FREE):
            missing = [shard for shard in planned if not shard.path.exists()]
            cluster.require_same_progress(strategy, len(planned) - len(missing))
            size = sum(shard.size for shard in missing) * math.prod(train.image_shape)
            files.require_space(workdir, size, f"A set of {supply.count:,} samples")
            if cluster.is_chief():
                shards.announce(planned, supply.classes, built.seen)
            if built.training:
                _train(built.training, train, workdir)
            _fill(missing, len(planned), supply)
            if cluster.is_chief():
                _conclude(built, workdir)


def build(options: SimpleNamespace) -> Run:
    parsed = bindings.Bindings(
        options.gin_file or [DEFAULT_CONFIG], options.gin_param or [], _flags(options)
    )
    with bindings.explained("The config cannot be built"):
        experiment, settings = Experiment(), Samples()
        keras.utils.set_random_seed(experiment.seed)
        earlier = None if is_builder(experiment.model) else _earlier(Path(experiment.model))
        splits = open_splits(experiment, earlier.image_shape if earlier else None)
        train, training = splits.train, None
        source: Sampler | Pool
        if experiment.proxy:
            source = _outside(experiment, train, labelled=not settings.label_with)
            seen = source.seen if source.seen is not None else np.zeros(0, np.uint64)
        elif earlier:
            source = gin.get_configurable(Sampler)(earlier.model)
            seen = shards.seen_by(Path(experiment.model) / "samples")
            if source.class_count:
                train = train.aligned(source.class_count, earlier.classes)
        else:
            training = _new_training(experiment, splits, Path(options.workdir))
            source = gin.get_configurable(Sampler)(training.trainer.model)
            seen = training.pool.fingerprints()
        supply = SampleMaker(settings, source, train, experiment.seed)
    return Run(splits, training, supply, seen, parsed.operative())


def _flags(options: SimpleNamespace) -> dict[str, Any]:
    if options.model and options.proxy:
        raise InputError("Samples come from --model or from --proxy, not from both.")
    return {
        **shared.data_flags(options),
        "Experiment.model": shared.absolute(options.model),
        "Experiment.proxy": shared.absolute(options.proxy),
        "Samples.count": options.count,
        "Samples.label_with": shared.absolute(options.label_with),
        "Samples.keep": options.keep,
        "Samples.scores": shared.absolute(options.scores),
    }


def _new_training(experiment: Experiment, splits: Splits, workdir: Path) -> Training:
    stage, train = Stage(), splits.train
    classes = 0 if train.labels is None else class_count(train)
    model = gin.get_configurable(experiment.model)(train.image_shape, classes)
    training = Training(
        "generator", stage, model, Splits(train), workdir=workdir, seed=experiment.seed
    )
    if not isinstance(training.trainer, FlowMatching):
        raise InputError(f"This config trains no generator. Build on {DEFAULT_CONFIG}.")
    return training


def _earlier(folder: Path) -> stored.Stored:
    if not (folder / "generator.keras").exists():
        raise InputError(f"--model must be the folder of a `generate` run, unlike {folder}.")
    return stored.load(folder / "generator.keras")


def _outside(experiment: Experiment, train: Pool, *, labelled: bool) -> Pool:
    if len(experiment.proxy) > 1:
        raise InputError("`generate` takes one --proxy. A folder of .npz files counts as one.")
    pool = data.load(experiment.proxy[0], train.image_shape).train
    if labelled and pool.labels is None and train.labels is not None:
        raise InputError(f"{pool.name} has no labels. Add --label_with, a classifier to give them.")
    return mixing.as_proxy(pool, train) if labelled else pool


def _train(training: Training, train: Pool, workdir: Path) -> None:
    model = training.trainer.model
    _log.info(
        "Training %s (%s weights) on %s images.",
        model.name,
        f"{model.count_params():,}",
        f"{len(train):,}",
    )
    training.run()
    if cluster.is_chief():
        generator = stored.Stored(model, train.image_shape, train.classes)
        stored.save(generator, workdir / "generator.keras")


def _fill(missing: list[shards.Shard], total: int, supply: SampleMaker) -> None:
    if len(missing) < total:
        _log.info("Resuming the samples after %d of %d shards.", total - len(missing), total)
    with console.progress("Sample") as tell:
        for done, shard in enumerate(missing):
            tell(f"shard {total - len(missing) + done + 1}/{total}", done / len(missing))
            pool = supply.make(shard)
            if cluster.is_chief():
                shard.write(pool)


def _conclude(built: Run, workdir: Path) -> None:
    samples = shards.read(workdir / "samples")
    histories = {"generator": built.training.history} if built.training else {}
    for warning in report.write_samples_report(samples, built.splits.train, workdir, histories):
        _log.warning("%s", warning)
    _log.info("Report: %s", workdir / "report.html")
    _log.info("Train on the %s samples with --proxy=%s", f"{len(samples):,}", workdir / "samples")
