"""Plain-language warnings about what an evaluation's figures do and do not show."""

from collections.abc import Iterator

import numpy as np
import scipy.special

from tf_robust.evaluation.results import Results, ThreatResult
from tf_robust.evaluation.suites import SQUARE
from tf_robust.ground.errors import spelled
from tf_robust.network import Classifier, Convention

_FEW_IMAGES = 200


def about_data(results: Results, convention: Convention) -> Iterator[str]:
    count, hits = len(results.labels), int(results.correct.sum())
    commonest = np.bincount(results.labels).max() / count
    chance = max(1 / len(results.classes), commonest if commonest < 1 else 0)
    # Would guessing do this well at least one time in a hundred?
    lucky = hits == 0 or (scipy.special.bdtrc(hits - 1, count, chance) > 0.01 and hits < count)
    one_answer = len(set(results.predictions)) == 1 < len(set(results.labels))
    guessing = one_answer or (lucky and hits / count < chance + 0.1)
    cause = "be untrained, or made for other data"
    if results.certificate:
        cause = "not have been trained under this much noise"
    if guessing and not convention.warnings:
        yield (
            f"Clean accuracy of {hits / count:.1%} is no better than guessing ({chance:.0%}), so "
            f"the robust figures mean little. The model may {cause}."
        )
    if count < _FEW_IMAGES:
        yield f"With only {count} images, read the intervals rather than the figures."
    if absent := len(results.classes) - len(set(results.labels)):
        yield f"{absent} of the {len(results.classes)} classes have no images in this evaluation."


def about_model(classifier: Classifier, suite: str) -> Iterator[str]:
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
    if suite == "pgd":
        yield "PGD-20 overstates robustness. Use it only to compare with papers that report it."


def about_attacks(result: ThreatResult) -> Iterator[str]:
    if result.gradient_fault:
        yield (
            f"The model's own gradient {result.gradient_fault}, so attacks that rely on it "
            f"overstate its robustness. The figure comes from: {result.attack}."
        )
    share = result.removed.get(SQUARE, 0) / len(result.broken_by)
    if result.black_box:
        yield spelled(
            f"The figure at {result.threat} is black-box: the model has no gradients, so it was "
            "only queried. An attacker with its weights will do better. Give the model that it "
            "came from as --source."
        )
    elif result.robust_accuracy is None:
        yield (
            f"The robust accuracy at {result.threat} is unknown, and at most {result.at_most:.1%}. "
            "No gradient, whether repaired or estimated from queries, predicts how the model's "
            "answers change, so an attack's failure shows nothing. Evaluate a version of the model "
            "that returns its scores and is made of differentiable TensorFlow operations."
        )
    elif share > 0.002 and not result.gradient_fault:
        yield (
            f"At {result.threat}, Square broke {share:.1%} of the images without gradients, after "
            "gradient attacks had failed on them. The model masks its gradients, and other attacks "
            + spelled("would probably break more. Those of --suite=fast are made for such models.")
        )


def about_examples(result: ThreatResult) -> Iterator[str]:
    if result.holds_in_8_bits is not None:
        yield (
            f"Of the {np.sum(~result.robust):,} adversarial examples kept at {result.threat}, "
            f"{result.holds_in_8_bits.sum():,} still fool the model as 8-bit files."
        )
