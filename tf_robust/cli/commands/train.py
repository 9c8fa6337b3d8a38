"""`tf-robust train`: from data to a trained, evaluated and exported model."""

from typing import Any

from tf_robust.cli import shared
from tf_robust.recipes import jobs
from tf_robust.runtime import cluster


def run(flags: dict[str, Any]) -> None:
    done = jobs.train(**flags)
    if done.results and cluster.is_chief():
        shared.show_results(done.results)
