"""`tf-robust rank`: says which proxy is closest to the real data."""

import dataclasses
import logging
from pathlib import Path
from types import SimpleNamespace

import gin
import numpy as np

from tf_robust import proxies, report
from tf_robust.cli import bindings, console, past_run, run_folder, shared
from tf_robust.cli.experiment import Experiment
from tf_robust.cli.inputs import short_names
from tf_robust.data import mixing
from tf_robust.data.opening import open_splits
from tf_robust.ground import files
from tf_robust.ground.errors import InputError
from tf_robust.network import OpenedModel
from tf_robust.runtime import cluster

_log = logging.getLogger(__name__)


@gin.configurable(module="tf_robust")
@dataclasses.dataclass
class Judging:
    """The training `steps` of the discriminator at each radius."""

    steps: int = 300


def run(options: SimpleNamespace) -> None:
    workdir = Path(options.workdir)
    threat, *more = past_run.chosen_threats(options.norm, options.epsilon, options.model)
    if more and options.epsilon:
        raise InputError("`rank` takes one --norm and one --epsilon.")
    with shared.devices() as strategy, strategy.scope():
        parsed = bindings.Bindings(
            options.gin_file or [], options.gin_param or [], shared.data_flags(options)
        )
        opened = OpenedModel.of(options.model, options.pixels) if options.model else None
        experiment = Experiment()
        real = open_splits(experiment, opened.image_shape if opened else None).train
        pools = {
            name: mixing.as_proxy(source, real)
            for name, source in short_names(options.proxy, suffix=True).items()
        }
        settings = Judging()
        config = parsed.operative()
        identity = {"data": real.digest(), "threat": str(threat), "model": options.model}
        identity["proxy"] = [pool.digest() for pool in pools.values()]
        with run_folder.claim(workdir, "rank", identity, config=config):
            with console.progress("Rank") as tell:
                ranking = proxies.rank(
                    real,
                    pools,
                    threat,
                    model=opened,
                    steps=settings.steps,
                    seed=experiment.seed,
                    on_progress=tell,
                )
            for proxy in ranking.proxies if options.save_scores else ():
                scores = proxy.discrimination.synthetic_scores(pools[proxy.name])
                if cluster.is_chief():
                    with files.atomic(
                        workdir / f"scores_{proxy.name.replace('/', '_')}.npy"
                    ) as draft:
                        np.save(draft, scores)
            if cluster.is_chief():
                report.write_ranking(ranking, workdir)
                console.show_cells(ranking.cells())
                _log.info("Report: %s", workdir / "report.html")
