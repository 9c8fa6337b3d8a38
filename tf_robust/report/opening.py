"""The top of the report: the verdict with its pictures, and the headline figures."""

import numpy as np
import tensorflow as tf

from tf_robust.evaluation.paired import interval
from tf_robust.evaluation.results import UNION, UNKNOWN, Results, ThreatResult
from tf_robust.evaluation.verdict import written
from tf_robust.report.blocks import Card, Opening, Strip
from tf_robust.threats import Ball


def opening_of(results: Results) -> Opening:
    verdict = results.verdict()
    strips = [
        _at_true_scale(results, result)
        for result in results.threats
        if result.gallery or isinstance(result.threat, Ball)
    ]
    checks = [(str(check), check.passed) for check in results.checks]
    return Opening(verdict.sentences, strips, verdict.advice, verdict.command, checks)


def cards_of(results: Results) -> list[Card]:
    """The figures that the run was for come first."""
    attacked = []
    for result in results.threats:
        name = f"{'Black-box' if result.black_box else 'Robust'} at {result.threat}"
        if result.known or result.black_box:
            attacked.append(_card(name, result.robust, f" · {result.attack}"))
        else:
            attacked.append(Card(name, UNKNOWN, f"at most {result.at_most:.1%} · {result.attack}"))
    if results.has_union and results.robust is not None:
        attacked.insert(0, _card(f"Robust to {UNION.lower()}", results.robust))
    if certificate := results.certificate:
        radius, failure = certificate.headline, f" · alpha {certificate.looks.alpha:g}"
        attacked.append(
            _card(f"Certified at ℓ2 {radius:g}", certificate.certified(radius), failure)
        )
    clean = _card("Clean accuracy", results.correct)
    if not results.is_about_shifts:
        return [clean, *attacked]
    shifted = [_card(f"On {name}", hits) for name, hits in results.shifts.items()]
    corrupted = [
        Card("Under corruptions", f"{row.accuracy:.1%}", row.method)
        for row in results.summary()
        if row.images is None
    ]
    return [*shifted, *corrupted, clean, *attacked]


def _card(label: str, hits: np.ndarray, how: str = "") -> Card:
    low, high = interval(hits)
    return Card(label, f"{hits.mean():.1%}", f"{low:.1%} to {high:.1%} · {len(hits):,} images{how}")


def _at_true_scale(results: Results, result: ThreatResult) -> Strip:
    """An image beside what the threat can make of it. The change is not magnified."""
    threat, image, fooled = result.threat, results.picture, []
    if not isinstance(threat, Ball):
        first = result.gallery[0]
        label, answer = (
            results.classes[results.labels[first.row]],
            results.name_of(first.prediction),
        )
        changed = f"Within {threat}, it is taken for {answer}"
        return Strip([(first.image, f"An image of {label}"), (first.adversarial, changed)])
    change = np.random.default_rng(0).standard_normal(image.shape, np.float32)
    label = results.classes[results.labels[0]]
    if result.gallery:
        example = max(result.gallery, key=lambda example: example.distance)
        image, label = example.image, results.classes[results.labels[example.row]]
        change = (example.adversarial - image) * np.float32(threat.epsilon / example.distance)
        size, answer = written(example.distance, threat), results.name_of(example.prediction)
        fooled = [(example.adversarial, f"Changed by {size}, it is taken for {answer}")]
    furthest = threat.project(tf.constant(image + change)[None], tf.constant(image)[None])
    limit = (furthest[0].numpy(), f"A change as large as {threat} allows")
    return Strip([(image, f"An image of {label}"), *fooled, limit])
