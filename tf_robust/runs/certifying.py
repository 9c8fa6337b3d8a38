"""`certify`, with the noise and the test images of any run folder."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tf_robust import report
from tf_robust.evaluation import Results, certifying, gate
from tf_robust.evaluation.sequential import ALPHA, DRAWS, Looks
from tf_robust.evaluation.suite_run import Progress
from tf_robust.ground import files
from tf_robust.ground.errors import InputError, naming_arguments
from tf_robust.network import OpenedModel
from tf_robust.runs import fair_images
from tf_robust.runs.evaluating import next_arguments, with_left_out
from tf_robust.runs.folder import RunFolder
from tf_robust.runtime import cluster

_log = logging.getLogger(__name__)


@naming_arguments({"data": "images", "radius": "radii"})
def certify(
    model: Any,
    images: Any = None,
    labels: Any = None,
    sigma: float | None = None,
    *,
    radii: float | Sequence[float] | None = None,
    draws: int = DRAWS,
    alpha: float = ALPHA,
    attack: bool = True,
    pixels: str | None = None,
    classes: Any = None,
    columns: Mapping[str, str] | None = None,
    limit: int | None = None,
    require: str | Sequence[str] = (),
    seed: int = 0,
    workdir: files.PathLike | None = None,
    on_progress: Progress = lambda doing, share: None,
) -> Results:
    """Proves for each image an ℓ2 radius within which the smoothed model's answer stays right.

    The smoothed model answers with the class that `model` gives most often under Gaussian noise
    (Cohen et al. 2019), and `export` serves it. Each image's radius is in `certificate.radius` of
    the results. It is 0 where the answer is wrong or is an abstention.

    Args:
        model: One model, given as for `evaluate`. So are `images`, `labels`, `pixels`, `classes`,
            `columns`, `limit` and `on_progress`.
        sigma: The noise's standard deviation, with pixels in [0, 1]. By default it is the one
            that a run trained with.
        radii: The radii to report. An image stops drawing noise once it is unlikely to reach the
            next of them. By default they are 0.5, 1, 1.5, 2, 2.5 and 3 times `sigma`.
        draws: The most noisy copies that one image gets.
        alpha: The most that the probability of a wrong certificate may be, for each image.
        attack: Also attack the smoothed model, which bounds its accuracy from above.
        require: Bounds on figures, such as "certified.0.5>=0.6" for the radius 0.5.
        workdir: A folder for the report. The same call on the same folder resumes.
    """
    run, requirements = RunFolder.of_model(model), gate.requirements(require)
    if sigma is None and (sigma := run.sigma if run else None) is None:
        raise InputError(
            "`certify` needs --sigma, the noise that the model was trained to withstand, such as "
            "0.25. A run of the `certified` recipe knows its own."
        )
    looks = Looks.of(sigma, draws, alpha, None if radii is None else np.ravel(radii).tolist())
    source = images if labels is None else (images, labels)
    opened = OpenedModel.of(model, pixels, classes)
    (pool,), left_out = fair_images.for_models([model], [opened], source, columns)
    opened = opened.settled(pool)

    def measure(progress: files.PathLike | None) -> Results:
        options: dict[str, Any] = {"attack": attack, "limit": limit, "seed": seed}
        results = certifying.certify(
            opened, pool, looks, progress_folder=progress, on_progress=on_progress, **options
        )
        arguments = next_arguments(model, model, opened, source, ())
        results = dataclasses.replace(results, arguments=arguments)
        return with_left_out(results, left_out).checked(requirements)

    if workdir is None:
        return measure(None)
    folder = RunFolder(workdir)
    identity = {
        "model": [opened.classifier(pool.image_shape).digest(), opened.convention.pixels],
        "data": pool.digest(),
        **dataclasses.asdict(looks),
        "radii": list(looks.radii),
        "limit": limit,
        "seed": seed,
    }
    with folder.claim("certify", identity, inputs=source if isinstance(source, list) else [source]):
        results = measure(folder.progress())
        if cluster.is_chief():
            report.write_report(results, workdir)
            folder.forget_progress()
            _log.info("Report: %s", folder.report)
    return results
