"""`tf-robust sweep`: trains a grid of settings and seeds, and tabulates the results."""

import logging
from typing import Any

from tf_robust.recipes import jobs
from tf_robust.report import terminal
from tf_robust.report.sweep import ADVICE

_log = logging.getLogger(__name__)


def run(flags: dict[str, Any]) -> None:
    done = jobs.sweep(**flags)
    if done.results:
        terminal.show_cells(done.results.cells())
        _log.info("%s", ADVICE)
        for warning in done.results.warnings:
            _log.warning("%s", warning)
    if done.failures:
        raise SystemExit(1)
