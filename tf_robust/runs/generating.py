"""A run of `generate`: it trains a generator on the real images, and samples it into shards."""

import logging
import math
from collections.abc import Callable

import keras
import tensorflow as tf

from tf_robust import data, report, runtime
from tf_robust.data import Pool, Seen, Splits, mixing, shards
from tf_robust.data.opening import class_count, open_splits
from tf_robust.ground import files
from tf_robust.ground.errors import InputError
from tf_robust.network import stored
from tf_robust.proxies import Sampler
from tf_robust.report import terminal
from tf_robust.runs import machine, weights
from tf_robust.runs.folder import RunFolder
from tf_robust.runs.run import Run
from tf_robust.runs.samples import SampleMaker
from tf_robust.runs.settings import Config, Experiment, Samples, Stage
from tf_robust.runs.stage import ReadyStage
from tf_robust.runtime import cluster
from tf_robust.trainers import FlowMatching

_log = logging.getLogger(__name__)


class Generation:
    """Builds and checks everything that a run will do, and writes nothing until `run`.

    Args:
        new_stage: Gives the settings of training. It is only called if a generator is trained.
        new_sampler: Makes the sampler of a generator.

    Attributes:
        stage: None if the images come from outside, or from the generator of an earlier run.
    """

    def __init__(
        self,
        experiment: Experiment,
        samples: Samples,
        new_stage: Callable[[], Stage],
        new_sampler: Callable[[keras.Model], Sampler],
        folder: RunFolder,
    ) -> None:
        keras.utils.set_random_seed(experiment.seed)
        self._experiment, self._folder = experiment, folder
        earlier = None if experiment.builder else _earlier_generator(experiment.model)
        shape = earlier.image_shape if earlier else None
        train = open_splits(experiment, shape, version=folder.splits_version).train
        self._train, self._generator = train, earlier and earlier.model
        self.stage: ReadyStage | None = None
        source: Sampler | Pool
        if experiment.proxy:
            source = _outside(experiment, train, labelled=samples.label_with is None)
            self._seen = source.seen
        elif earlier:
            source = new_sampler(earlier.model)
            self._seen = Seen.load(RunFolder(experiment.model).samples)
            if source.class_count:
                train = train.aligned(source.class_count, earlier.classes)
        else:
            self.stage = self._ready_stage(new_stage())
            self._generator = self.stage.trainer.model
            source, self._seen = new_sampler(self._generator), Seen.of(self.stage.pool)
        self._maker = SampleMaker(samples, source, train, experiment.seed)

    def run(self, config: Config) -> Run:
        """Trains the generator and fills the shards, resuming either."""
        folder, maker, train = self._folder, self._maker, self._train
        planned = shards.plan(folder.samples, maker.count, train.image_shape)
        identity = {"training data": train.digest(), **maker.identity()}
        if self._generator and not self.stage:
            identity["model"] = weights.digest(self._generator)
        version = folder.splits_version
        with folder.claim("generate", identity, config=config, inputs=self._experiment.sources()):
            missing = sum(shard.size for shard in planned if not shard.path.exists())
            size = missing * math.prod(train.image_shape)
            files.require_space(folder.path, size, f"A set of {maker.count:,} samples")
            machine.announce(runtime.current().dtype())
            if cluster.is_chief():
                folder.note(splits=version)
                shards.announce(planned, maker.classes, self._seen or Seen.nothing())
            if self.stage:
                self._train_generator(self.stage)
            self._fill(planned)
            results = self._report() if cluster.is_chief() else None
        return Run(folder.path, self._generator, results)

    def _ready_stage(self, settings: Stage) -> ReadyStage:
        train, experiment = self._train, self._experiment
        assert experiment.builder is not None
        classes = 0 if train.labels is None else class_count(train)
        model = experiment.builder(train.image_shape, classes)
        stage = ReadyStage(
            "generator", settings, model, Splits(train), folder=self._folder, seed=experiment.seed
        )
        if not isinstance(stage.trainer, FlowMatching):
            raise InputError("This config trains no generator. Build on proxy/generator.")
        return stage

    def _train_generator(self, stage: ReadyStage) -> None:
        model, train = stage.trainer.model, self._train
        size, count = f"{model.count_params():,}", f"{len(train):,}"
        _log.info("Training %s (%s weights) on %s images.", model.name, size, count)
        stage.run()
        if cluster.is_chief():
            self._folder.forget_other_weights(weights.digest(model), trained_now=stage.has_trained)
            generator = stored.Stored(model, train.image_shape, train.classes)
            stored.save(generator, self._folder.generator)

    def _fill(self, planned: list[shards.Shard]) -> None:
        strategy, total = tf.distribute.get_strategy(), len(planned)
        cluster.from_each_worker(strategy, 0)  # Waits for the chief to delete any stale shards.
        missing = [shard for shard in planned if not shard.path.exists()]
        cluster.require_same_progress(strategy, present := total - len(missing))
        if present:
            _log.info("Resuming the samples after %d of %d shards.", present, total)
        with terminal.progress("Sample") as tell:
            for done, shard in enumerate(missing):
                tell(f"shard {present + done + 1}/{total}", done / len(missing))
                pool = self._maker.make(shard)
                if cluster.is_chief():
                    shard.write(pool)

    def _report(self) -> dict[str, object]:
        folder = self._folder
        samples = shards.read(folder.samples)
        histories = {"generator": self.stage.history} if self.stage else {}
        results = report.write_samples_report(samples, self._train, folder.path, histories)
        for warning in results["warnings"]:
            _log.warning("%s", warning)
        _log.info("Report: %s", folder.report)
        _log.info("Train on the %s samples with --proxy=%s", f"{len(samples):,}", folder.samples)
        return results


def _earlier_generator(run: object) -> stored.Stored:
    if not isinstance(run, str) or not RunFolder(run).generator.exists():
        raise InputError(f"--model must be the folder of a `generate` run, unlike {run}.")
    return stored.load(RunFolder(run).generator)


def _outside(experiment: Experiment, train: Pool, *, labelled: bool) -> Pool:
    if len(experiment.proxy) > 1:
        raise InputError("`generate` takes one --proxy. A folder of .npz files counts as one.")
    pool = data.load(experiment.proxy[0], train.image_shape).train
    if labelled and pool.labels is None and train.labels is not None:
        raise InputError(f"{pool.name} has no labels. Add --label_with, a classifier to give them.")
    return mixing.as_proxy(pool, train) if labelled else pool
