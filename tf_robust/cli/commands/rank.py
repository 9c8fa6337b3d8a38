"""`tf-robust rank`: says which proxy is closest to the real data."""

from typing import Any

from tf_robust.recipes import jobs
from tf_robust.report import terminal
from tf_robust.runtime import cluster


def run(flags: dict[str, Any]) -> None:
    ranking = jobs.rank(**flags)
    if cluster.is_chief():
        terminal.show_cells(ranking.cells())
