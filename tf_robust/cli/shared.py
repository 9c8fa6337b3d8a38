"""Steps that several commands take."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from tf_robust.cli import console
from tf_robust.evaluation import Results
from tf_robust.ground.errors import InputError
from tf_robust.runtime import cluster

CURVE_IMAGES = 200
"""How many images the report's curve of accuracy against ε rests on, unless all are asked for."""

_log = logging.getLogger(__name__)


def absolute(source: Any) -> Any:
    """Makes paths absolute, so that a saved config works from anywhere. Names stay as they are."""
    if isinstance(source, list):
        return list(map(absolute, source))
    if isinstance(source, str) and source not in ("", "demo") and Path(source).exists():
        return str(Path(source).resolve())
    return source


def data_flags(options: SimpleNamespace) -> dict[str, Any]:
    """The bindings for the flags that name the data and the training's length."""
    sources = absolute(options.data)
    return {
        "Experiment.data": sources[0] if sources and len(sources) == 1 else sources,
        "Experiment.test_data": absolute(options.test_data),
        "Experiment.image_size": options.image_size,
        "Experiment.seed": options.seed,
        "Stage.epochs": getattr(options, "epochs", None),
        "Stage.batch_size": getattr(options, "batch_size", None),
    }


def corruptions(options: SimpleNamespace) -> Any:
    if options.corruptions and options.corruption_data:
        raise InputError("Give --corruptions or --corruption_data, not both.")
    return absolute(options.corruption_data) or options.corruptions


@contextlib.contextmanager
def devices() -> Iterator[tf.distribute.Strategy]:
    """The strategy that a command runs under. It explains the machines' failures."""
    strategy = cluster.default_strategy()
    try:
        yield strategy
    except tf.errors.ResourceExhaustedError as error:
        cause = error.message.strip().rpartition("\n\n")[2].partition("\n")[0]
        raise InputError(
            f"Memory or disk space ran out. For memory, lower --batch_size. {cause}"
        ) from error
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError):
        if not cluster.has_workers(strategy):
            raise
        _log.warning("A worker was lost. Start all workers again, and the run resumes.")
        raise SystemExit(1) from None


def progress_folder(workdir: Path) -> Path | None:
    """Where an evaluation keeps its progress. Workers must stay in step, so they keep none."""
    if cluster.has_workers(tf.distribute.get_strategy()):
        return None
    return workdir / ".evaluation"


def conclude(results: Results, workdir: Path, before: Results | None = None) -> None:
    """Prints the summary of a report that has been written."""
    shutil.rmtree(workdir / ".evaluation", ignore_errors=True)
    if before:
        console.show("Before training")
        console.show(before.table())
        console.show("After training")
    console.show(results.table())
    for warning in results.warnings:
        _log.warning("%s", warning)
    _log.info("Report: %s", workdir / "report.html")
