"""What several commands do alike."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from tf_robust.evaluation import Results
from tf_robust.recipes import jobs
from tf_robust.recipes.recipe import Recipe
from tf_robust.report import terminal
from tf_robust.runs import machine

_FAILED_A_REQUIREMENT = 3

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def model_job(flags: Mapping[str, Any]) -> Iterator[Any]:
    """Imports the modules that --gin_param names, sets up the machine, and yields the strategy."""
    with jobs.job(flags, verbose=True) as strategy:
        Recipe({"gin_param": flags.get("gin_param", ())}).used()
        machine.announce()
        yield strategy


def show_results(results: Results) -> None:
    terminal.show(results.table())
    for note in results.notes:
        _log.info("%s", note)
    for warning in results.warnings:
        _log.warning("%s", warning)
    terminal.show("\n".join(map(str, ["", results.verdict(), *results.checks])), wrap=False)
    if not results.passed:
        raise SystemExit(_FAILED_A_REQUIREMENT)
