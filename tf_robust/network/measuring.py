"""Tries the known pixel scalings and class orders on a sample of labelled images.

The convention that is expected stays, unless another one beats it by a wide margin and beyond
luck. So measuring is no way of picking the best score on a test set.
"""

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np

from tf_robust.data import Pool
from tf_robust.ground.errors import InputError, spelled
from tf_robust.models.pixels import scalings_for
from tf_robust.network import class_names, evidence, scaling
from tf_robust.network.classifier import Classifier
from tf_robust.network.convention import Convention, listed
from tf_robust.network.evidence import Attempt

_SCREENED, _SAMPLED, _MOST_SAMPLED = 64, 256, 1024
"""How many images every scaling gets, how many the best few get, and how many a close call gets."""
_FINALISTS = 3
_SURE = 0.98
"""An accuracy that leaves no room for a better convention to show."""
_LUCK = 0.01
"""How often luck may change the convention, over all that are tried."""
_MARGIN = 0.25
"""The share of the errors that another convention has to remove."""
_LEAST_SPAN = 0.45


def measured(
    expected: Convention,
    classifier: Classifier,
    pool: Pool,
    *,
    untrained: bool,
    for_training: bool,
) -> Convention:
    """The convention that fits the labelled `pool`. Raises InputError if clearly none does.

    Args:
        classifier: The model, with the pixels of `expected` applied.
        untrained: Its last layer is random, so that whatever fits does so by accident.
        for_training: Accept a model that does no better than guessing.
    """
    sample = _Sample(classifier, expected, pool)
    expected = dataclasses.replace(expected, classes=next(iter(sample.orders)))
    # With one class, the best score would go to whatever makes the model always name it.
    if sample.one_class or (untrained and for_training):
        return expected
    default = sample.attempts([expected.pixels], _SAMPLED)[0]
    if np.isnan(default.logits).any():
        return expected  # The evaluation names the image.
    if untrained or default.accuracy >= _SURE:
        return _accepted(expected, default, [], pool, untrained=untrained, may_guess=for_training)

    fixed = expected.pixels_from in ("saved", "preprocessor")
    scalings = [expected.pixels] if fixed else scalings_for(pool.image_shape[-1])
    screened = sample.attempts([expected.pixels, *scalings], _SCREENED)
    finalists = _finalists(screened)
    attempts = sample.attempts(finalists, _SAMPLED)
    level = _LUCK / len(screened)
    if not _clear_winner(attempts, level) and _clear_winner(attempts, 0.2):
        attempts = sample.attempts(finalists, _MOST_SAMPLED)

    given = expected.pixels_from == "given"
    allowed = [each for each in attempts if not given or each.pixels == expected.pixels]
    chosen = _clear_winner(allowed, level) or attempts[0]
    if _in_rgb(chosen.pixels) != _in_rgb(expected.pixels) and not for_training:
        _refuse_faint(sample, attempts[0], chosen, pool)
    warnings = list(expected.warnings)
    # A model that is stopped anyway deserves the more helpful message on less evidence.
    margin = _MARGIN if chosen.at_chance and not for_training else 2 * _MARGIN
    if disorder := _disorder(chosen, allowed, attempts, pool, level, margin):
        if not (expected.classes_from == "given" or (given and not pool.classes)):
            raise InputError(disorder)
        warnings.append(spelled(disorder))
    elif rival := _rival(chosen, attempts):
        warnings.append(spelled(_doubt(chosen, rival)))
    expected = dataclasses.replace(expected, warnings=warnings)
    may_guess = for_training or disorder is not None
    return _accepted(expected, chosen, screened, pool, untrained=False, may_guess=may_guess)


class _Sample:
    """Images drawn from each class in turn, with the model's logits under each scaling so far."""

    def __init__(self, classifier: Classifier, expected: Convention, pool: Pool) -> None:
        self._classifier, self._applied = classifier, expected.pixels
        labels = pool.require_labels()
        shuffled = np.random.default_rng(0).permutation(len(labels))
        by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
        turns = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
        rows = by_class[np.argsort(turns, kind="stable")][:_MOST_SAMPLED]
        self._pool, self.one_class = pool.select(rows), labels.min() == labels.max()
        self._logits: dict[str, np.ndarray] = {}
        self.orders = {
            classes: labels[rows]
            for classes, labels in _orders(pool, classifier.class_count, expected.classes).items()
        }

    def attempts(self, scalings: Sequence[str], count: int) -> list[Attempt]:
        """Each scaling with each order, on the first images. The expected order comes first."""
        return [
            Attempt(pixels, classes, self._logits_under(pixels, count), labels[:count])
            for pixels in dict.fromkeys(scalings)
            for classes, labels in self.orders.items()
        ]

    def span(self) -> float:
        """The share of the range from black to white that the images use."""
        low, high = np.quantile(self._pool.head(_SCREENED).floats()[:, ::3, ::3], [0.001, 0.999])
        return float(high - low)

    def _logits_under(self, pixels: str, count: int) -> np.ndarray:
        parts = [self._logits.get(pixels, np.zeros((0, self._classifier.class_count), np.float32))]
        rows, size = (
            np.arange(len(parts[0]), min(count, len(self._pool))),
            self._classifier.batch_size,
        )
        for start in range(0, len(rows), size):
            images = self._pool.floats(rows[start : start + size])
            parts.append(self._classifier.logits(scaling.rescaled(images, pixels, self._applied)))
        self._logits[pixels] = np.concatenate(parts)
        return self._logits[pixels][:count]


def _orders(
    pool: Pool, count: int, classes: Sequence[str] | None
) -> dict[tuple[str, ...] | None, np.ndarray]:
    """The labels of `pool` in each order that the model may have, the likeliest first."""
    candidates = [classes] if classes else class_names.usual_orders(pool, count)
    orders: dict[tuple[str, ...] | None, np.ndarray] = {}
    for names in candidates:
        with contextlib.suppress(InputError):
            aligned = class_names.aligned(pool, count, names)
            if not any(np.array_equal(aligned.require_labels(), seen) for seen in orders.values()):
                orders[aligned.classes] = aligned.require_labels()
    if not orders:
        class_names.aligned(pool, count, classes)  # This says why none fits.
    return orders


def _finalists(screened: list[Attempt]) -> list[str]:
    """The expected scaling, and the few that may yet beat it in a known order or in any other."""
    default = screened[0]
    close = [each for each in screened if evidence.luck(default.hits, each.hits) > 0.1]
    close.sort(key=lambda each: (-each.accuracy, each.loss))
    best = list(dict.fromkeys(each.pixels for each in close if each.pixels != default.pixels))
    permuted = max(screened, key=lambda each: each.permuted_hits.sum())
    # A scaling in BGR is always compared with the same one in RGB.
    twins = [_in_rgb(pixels) for pixels in best[:1]]
    return [default.pixels, *best[:_FINALISTS], *twins, permuted.pixels]


def _clear_winner(attempts: list[Attempt], level: float) -> Attempt | None:
    """The attempt that beats the first widely, if luck would do so less often than `level`."""
    winners = [each for each in attempts if _beats(each, attempts[0], level)]
    if not winners:
        return None
    # A network of ReLUs scores much the same at several scales. Its confidence tells them apart.
    best = max(winners, key=lambda each: each.accuracy)
    tied = [each for each in winners if evidence.luck(best.hits, each.hits) > 0.05]
    in_rgb = {each.pixels for each in tied if _in_rgb(each.pixels) == each.pixels}
    tied = [e for e in tied if e.pixels in in_rgb or _in_rgb(e.pixels) not in in_rgb]
    return min(tied, key=lambda each: each.loss)


def _beats(one: Attempt, other: Attempt, level: float) -> bool:
    wide = evidence.mended(one.hits, other.hits) >= _MARGIN
    return wide and one.above_chance and evidence.luck(one.hits, other.hits) < level


def _in_rgb(pixels: str) -> str:
    return "0-1" if pixels == "bgr" else pixels.removeprefix("bgr-")


def _rival(chosen: Attempt, attempts: list[Attempt]) -> Attempt | None:
    """An attempt that looks better, though a flag or the lack of images keeps it from winning."""
    best = max(attempts, key=lambda each: (each.accuracy, -each.loss))
    return (
        best if _beats(best, chosen, 0.01) or (best.hits.all() and not chosen.hits.any()) else None
    )


def _doubt(chosen: Attempt, rival: Attempt) -> str:
    flags = [f"--pixels={rival.pixels}"] * (rival.pixels != chosen.pixels)
    if rival.classes != chosen.classes:
        flags.append(f"--classes in the order {listed(rival.classes or ('0', '1', '2', '...'))}")
    return (
        f"On {len(chosen.hits)} labelled images the model scores {chosen.accuracy:.0%} as it is "
        f"used here, and {rival.accuracy:.0%} with {' and '.join(flags)}. Check which is right."
    )


def _refuse_faint(sample: _Sample, default: Attempt, chosen: Attempt, pool: Pool) -> None:
    """On dark or hazy images, a wrong scaling can score best just by restoring their contrast."""
    if (span := sample.span()) < _LEAST_SPAN:
        raise InputError(
            f"The model scores {default.accuracy:.0%} with --pixels={default.pixels} and "
            f"{chosen.accuracy:.0%} with --pixels={chosen.pixels}. But the images of {pool.name} "
            f"use only {span:.0%} of the range from black to white, so the second may just make "
            "up for that. Give the --pixels that the model was trained with."
        )


def _disorder(
    chosen: Attempt,
    allowed: list[Attempt],
    attempts: list[Attempt],
    pool: Pool,
    level: float,
    margin: float,
) -> str | None:
    """The message for a model that fits only with its classes in an order that is not known."""
    best = max(allowed, key=lambda each: (each.permuted_hits.sum(), each is chosen))
    hits, known = best.permuted_hits, max(attempts, key=lambda each: each.accuracy).hits
    clear = evidence.mended(hits, known) >= margin and evidence.luck(hits, known) < level
    # However few they are, images that are all wrong as named and all right otherwise must stop us.
    if not (clear or (len(hits) >= 4 and hits.all() and not chosen.hits.any() and not known.all())):
        return None
    names = best.classes or [str(index) for index in range(best.logits.shape[1])]
    order = [names[label] for label in np.argsort(best.renumbered())]
    if not pool.classes:
        remedy = f"Renumber the labels, or go on all the same by giving --pixels={chosen.pixels}."
    elif len(order) > 20 or any("," in name or "'" in name for name in order):
        remedy = "Give --classes a file with their names in the order of its outputs."
    else:
        remedy = f"If so, add --classes='{','.join(order)}'."
    return (
        f"The model scores {chosen.accuracy:.0%} on {len(hits)} images of {pool.name}, but "
        f"{hits.mean():.0%} with its classes in another order. Its outputs seem to stand for "
        f"{listed(order)}. {remedy}"
    )


def _accepted(
    expected: Convention,
    chosen: Attempt,
    tried: list[Attempt],
    pool: Pool,
    *,
    untrained: bool,
    may_guess: bool,
) -> Convention:
    """The convention of `chosen`, unless the model only guesses with it and may not."""
    if chosen.at_chance and not may_guess and expected.pixels_from != "saved":
        scores = {e.pixels: e.accuracy for e in sorted(tried, key=lambda each: each.accuracy)}
        others = ", ".join(f"{key} {scores[key]:.0%}" for key in scores if key != chosen.pixels)
        message = (
            f"The model scores {chosen.accuracy:.0%} on {len(chosen.hits)} images of {pool.name} "
            f"with --pixels={chosen.pixels}, which is no better than guessing. "
            + (f"No other scaling or known class order clearly fits ({others}). " if others else "")
            + (
                "Its last layer has never been trained."
                if untrained
                else "It may be untrained, made for other data, or expect other preprocessing."
            )
        )
        if expected.pixels_from != "given":
            raise InputError(f"{message} To go on all the same, give --pixels={chosen.pixels}.")
        return dataclasses.replace(expected, warnings=[*expected.warnings, spelled(message)])
    if untrained or not chosen.above_chance:
        return expected
    inferred = ("assumed", "layers", "outputs", "teachable")
    return Convention(
        chosen.pixels,
        "measured" if expected.pixels_from in inferred else expected.pixels_from,
        chosen.classes,
        "measured" if expected.classes_from == "assumed" else expected.classes_from,
        expected.warnings,
    )
