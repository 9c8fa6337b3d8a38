"""`tf-robust certify`: proves an ℓ2 radius for each image by randomised smoothing, and reports."""

from typing import Any

from tf_robust.cli import shared
from tf_robust.report import terminal
from tf_robust.runs.certifying import certify
from tf_robust.runtime import cluster

_SAME_NAMES = (
    *("sigma", "draws", "alpha", "attack", "pixels", "classes", "columns", "limit", "require"),
    *("seed", "workdir"),
)


def run(flags: dict[str, Any]) -> None:
    options = {name: flags[name] for name in _SAME_NAMES if name in flags}
    with (
        shared.model_job(flags) as strategy,
        strategy.scope(),
        terminal.progress("Certify") as tell,
    ):
        results = certify(
            flags["model"],
            flags.get("data"),
            radii=flags.get("radius"),
            on_progress=tell,
            **options,
        )
    if cluster.is_chief():
        shared.show_results(results)
