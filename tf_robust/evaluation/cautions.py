"""Plain-language warnings about what an evaluation's figures do and do not show."""

from collections.abc import Iterator

import numpy as np
import scipy.special

from tf_robust.evaluation.results import Results, ThreatResult
from tf_robust.evaluation.suites import SQUARE
from tf_robust.network import Classifier

_FEW_IMAGES = 200


def about_data(results: Results) -> Iterator[str]:
    count, hits = len(results.labels), int(results.correct.sum())
    commonest = np.bincount(results.labels).max() / count
    chance = max(1 / len(results.classes), commonest if commonest < 1 else 0)
    # Would guessing do this well at least one time in a hundred?
    lucky = hits == 0 or (scipy.special.bdtrc(hits - 1, count, chance) > 0.01 and hits < count)
    one_answer = len(set(results.predictions)) == 1 < len(set(results.labels))
    if one_answer or (lucky and hits / count < chance + 0.1):
        yield (
            f"Clean accuracy of {hits / count:.1%} is no better than guessing ({chance:.0%}), so "
            "the robust figures mean little. The model may be untrained, or not match the data: "
            "check the order of its classes, and the pixels that it expects (--pixels)."
        )
    if count < _FEW_IMAGES:
        yield f"With only {count} images, read the intervals rather than the figures."
    if absent := len(results.classes) - len(set(results.labels)):
        yield f"{absent} of the {len(results.classes)} classes have no images in this evaluation."


def about_model(classifier: Classifier, suite: str, gradient_sizes: np.ndarray) -> Iterator[str]:
    if classifier.stochastic:
        yield (
            "The model is stochastic. Attacks averaged its gradients over 20 passes, and an image "
            "counts as broken if any of 5 further passes misclassifies its adversarial example."
        )
    if suite == "standard" and classifier.class_count < 4:
        yield (
            f"The DLR loss needs 4 classes and the model has {classifier.class_count}, so targeted "
            "APGD climbed the plain margin."
        )
    for kind, count in (
        ("zero", (gradient_sizes == 0).sum()),
        ("NaN or infinite", (~np.isfinite(gradient_sizes)).sum()),
    ):
        if count:
            yield (
                f"The gradient is {kind} on {count} of {len(gradient_sizes)} images checked. "
                "Gradient attacks are blind there, and the true robust accuracy may be lower."
            )
    if suite == "pgd":
        yield "PGD-20 overstates robustness. Use it only to compare with papers that report it."


def about_attacks(result: ThreatResult, escalated: bool) -> Iterator[str]:
    share = result.removed.get(SQUARE, 0) / len(result.broken_by)
    if share > 0.002:
        yield (
            f"At {result.threat}, Square broke {share:.1%} of the images without gradients, after "
            "gradient attacks had failed on them. The model masks its gradients, and a longer or "
            "tailored attack would probably break more."
        )
    elif escalated:
        yield (
            f"At {result.threat}, the fast suite saw signs of masked gradients and went on to run "
            "every attack at full length."
        )
