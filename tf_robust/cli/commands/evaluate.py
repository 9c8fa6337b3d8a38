"""`tf-robust evaluate`: attacks a model, and reports."""

import logging
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

from tf_robust import evaluation, parallel, report, threats
from tf_robust.cli import bindings, console, past_run, run_folder, shared
from tf_robust.cli.inputs import open_shifts
from tf_robust.errors import InputError
from tf_robust.evaluation import Subject
from tf_robust.evaluation.campaign import check_suite

_log = logging.getLogger(__name__)


def run(options: SimpleNamespace) -> None:
    workdir, suite = Path(options.workdir), options.suite or "standard"
    check_suite(suite)
    chosen = _threats(options.norm or [], options.epsilon or [], Path(options.model))
    with parallel.default_strategy().scope():
        bindings.Bindings([], options.gin_param or [], {}).operative()
        subject = Subject.of(options.model, options.pixels or "0-1")
        pool = past_run.test_images(Path(options.model), options.data, subject.image_shape)
        settings = {
            "suite": suite,
            "limit": options.limit,
            "corruptions": shared.corruptions(options) or False,
            "seed": options.seed or 0,
        }
        identity = {
            "model": [subject.classifier(pool.image_shape).digest(), subject.pixels],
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
                    subject,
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
            if parallel.is_chief():
                report.write_report(
                    results, workdir, histories=past_run.histories(Path(options.model))
                )
                shared.conclude(results, workdir)


def _threats(norms: Sequence[str], radii: Sequence[str], model: Path) -> list[threats.Threat]:
    known = past_run.threats(model)
    if not radii:
        chosen = [threats.parse(*pair) for pair in known or [("linf", 8 / 255)]]
        if norms and {threat.norm for threat in chosen} != {norm.lower() for norm in norms}:
            raise InputError(
                f"--norm={norms[-1]} needs an --epsilon, such as 0.5 for l2 or 12 for l1."
            )
        _log.info(
            "Evaluating at %s, %s.",
            ", ".join(map(str, chosen)),
            "the run's threat" if known else "the default",
        )
        return chosen
    if not norms:
        norms = [known[0][0] if known else "linf"]
        _log.info(
            "Evaluating in the %s norm, %s.", norms[0], "the run's" if known else "the default"
        )
    if len(norms) not in (1, len(radii)):
        raise InputError(
            f"Give one --norm, or one for each --epsilon: not {len(norms)} for {len(radii)}."
        )
    return list(map(threats.parse, list(norms) * len(radii), radii))
