"""`tf-robust sweep`: trains a grid of settings and seeds, and tabulates the results."""

import hashlib
import logging
import shlex
from pathlib import Path
from types import SimpleNamespace

import gin

from tf_robust.cli import bindings, console, grid, main, own_code, run_folder, scheduler
from tf_robust.cli.commands import train
from tf_robust.ground.errors import InputError
from tf_robust.report.sweep import Summary

_log = logging.getLogger(__name__)


def run(options: SimpleNamespace) -> None:
    workdir = Path(options.workdir)
    bindings.Bindings(options.gin_file or [], options.gin_param or [], {})
    trials = grid.trials(grid.Sweep(), options)
    digests: dict[str, str] = {}
    for trial in trials:
        digests |= _checked_digests(trial)
    waiting = [trial for trial in trials if not trial.finished]
    if options.print_commands:
        for trial in waiting:
            print(shlex.join(["tf-robust", "train", *trial.arguments]))
        return
    # The grid may grow or shrink, but a trial that has begun must stay what it was.
    earlier = run_folder.record(workdir).get("identity", {})
    with run_folder.claim(workdir, "sweep", earlier | digests):
        if len(waiting) < len(trials):
            _log.info(
                "%d of %d trials are finished already.", len(trials) - len(waiting), len(trials)
            )
        devices = scheduler.gpus()
        scheduler.run_all(waiting, devices, options.jobs or len(devices) or 1)
        failed = [trial for trial in trials if not trial.finished]
        summary = Summary.of((trial.folder.name, trial.point, trial.results()) for trial in trials)
        failures = [f"{t.folder.name} failed. {scheduler.last_words(t)}" for t in failed]
        summary.write(workdir, failures)
    console.show_cells(summary.cells())
    for warning in summary.warnings:
        _log.warning("%s", warning)
    _log.info("Report: %s", workdir / "report.html")
    if failed:
        _log.warning(
            "%d of %d trials failed. See %s. The same command tries them again.",
            *(len(failed), len(trials), failed[0].log),
        )
        raise SystemExit(1)


def _checked_digests(trial: grid.Trial) -> dict[str, str]:
    """Parses the trial's config, so that a misspelling stops the sweep before it starts."""
    options = main.parse("train", trial.arguments)
    flags = train.flag_bindings(options)
    for key in trial.point:
        if flags.get(key.rpartition("/")[2]) is not None:
            raise InputError(
                f"A flag sets {key} for every trial, so it cannot vary. Drop the flag."
            )
    train.parse_config(options)
    config = gin.config_str()
    bound = sorted(item for item in bindings.read(config).items() if item[0].name != "Sweep")
    digest = hashlib.sha256(repr(bound).encode()).hexdigest()[:16]
    return {f"config of {trial.folder.name}": digest, **own_code.digests(config)}
