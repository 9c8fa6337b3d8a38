"""`tf-robust evaluate`: attacks a model, and reports."""

from pathlib import Path
from types import SimpleNamespace

from tf_robust import evaluation, report
from tf_robust.cli import bindings, console, past_run, run_folder, shared
from tf_robust.cli.inputs import open_shifts
from tf_robust.evaluation.suite_run import check_suite
from tf_robust.network import OpenedModel
from tf_robust.runtime import cluster


def run(options: SimpleNamespace) -> None:
    workdir, suite = Path(options.workdir), options.suite or "standard"
    check_suite(suite)
    chosen = past_run.chosen_threats(options.norm, options.epsilon, options.model)
    with shared.devices() as strategy, strategy.scope():
        bindings.Bindings([], options.gin_param or [], {}).operative()
        opened = OpenedModel.of(options.model, options.pixels)
        pool = past_run.test_images(Path(options.model), options.data, opened.image_shape)
        settings = {
            "suite": suite,
            "limit": options.limit,
            "corruptions": shared.corruptions(options) or False,
            "seed": options.seed or 0,
        }
        identity = {
            "model": [opened.classifier(pool.image_shape).digest(), opened.pixels or "0-1"],
            "data": pool.digest(),
            "threat": [str(threat) for threat in chosen],
            **settings,
        }
        sources = [
            *(options.source or ()),
            *map(past_run.instance_source, options.instance_source or ()),
        ]
        with run_folder.claim(workdir, "evaluate", identity):
            with console.progress("Evaluate") as tell:
                results = evaluation.evaluate(
                    opened,
                    pool,
                    threats=chosen,
                    shifts=open_shifts(options.shift or [], pool.image_shape),
                    sources=sources,
                    distances=options.distances or shared.CURVE_IMAGES,
                    keep_adversarial=bool(options.save_adversarial),
                    progress_folder=shared.progress_folder(workdir),
                    on_progress=tell,
                    **settings,
                )
            if cluster.is_chief():
                report.write_report(
                    results, workdir, histories=past_run.histories(Path(options.model))
                )
                shared.conclude(results, workdir)
