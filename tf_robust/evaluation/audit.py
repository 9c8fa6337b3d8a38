"""Checks a model's gradient against the changes of its own answers, and chooses what to follow.

Two tests compare the change of a margin that a gradient predicts with the change that happens.
The local test moves a few pixels a little. The path test adds up the gradient along the line from
one image to another, and so notices jumps that no small move happens to cross.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_robust.network import Classifier, LogitsFn
from tf_robust.network.gradients import Estimated, Gradient, Own, Repaired
from tf_robust.network.gradients_trace import Trace
from tf_robust.runtime import parallel
from tf_robust.threats import Threat

LARGEST_ESTIMATED = 4096
"""The most values that an image may have if its gradient is to be estimated from queries."""

_WIDTHS = (0.5 / 255, 4 / 255, 32 / 255)
_PROBES = 16
_PATH_POINTS = 8
_EXACT, _USABLE = 0.98, 0.8
"""Correlations between predicted and true changes, which 7 images in 8 have to reach."""

OWN, REPAIRED = Own(), Repaired()

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Audit:
    """What the audit found at one threat.

    Attributes:
        fault: What is wrong with the model's own gradient, as the end of a sentence, or "".
        guides: The gradients that are worth following, the most reliable first.
        exact: One of them predicts the model's small changes as a true gradient does.
        trusted: One of them predicts them well enough for an attack's failure to mean something.
        differentiable: The model has a gradient of its own, true or not.
    """

    fault: str
    guides: tuple[Gradient, ...]
    exact: bool = True
    trusted: bool = True
    differentiable: bool = True


class Auditor:
    """Audits `classifier` around some of the `images` that it is evaluated on."""

    def __init__(self, classifier: Classifier, images: np.ndarray) -> None:
        self._classifier, self._missing = classifier, set[Gradient]()
        count = max(len(images), 8)
        self._images = np.resize(images, (count, images[0].size))
        self._others = np.roll(self._images, 1, 0)
        self._others[::4] = 1 - self._images[::4]
        # Each image's margin is taken against another rival, so that all the logits are covered.
        ranked = np.argsort(-self._logits(self._images), 1)
        rivals = ranked[np.arange(count), 1 + np.arange(count) % min(ranked.shape[1] - 1, 9)]
        self._slope = np.zeros(ranked.shape, np.float32)
        self._slope[np.arange(count), ranked[:, 0]] = -1
        self._slope[np.arange(count), rivals] = 1
        self._compiled = parallel.Compiled(self._compare)

    def __call__(self, threat: Threat) -> Audit:
        rng = np.random.default_rng(0)
        per_value = threat.epsilon / threat.diameter(self._classifier.image_shape)
        noise = rng.uniform(-1, 1, self._images.shape) * max(per_value, 8 / 255)
        # Reflecting the noise at the edges of the pixel box leaves no two values tied.
        points = (1 - np.abs(1 - np.abs(self._images + noise))).astype(np.float32)
        clean = self._measure(self._images, self._others, self._images)
        soft = self._measure(points, points, points, softness=0.3)
        probes = functools.cache(lambda width: self._probes(points, width))
        path = self._path()
        if not np.any(path["change"]) and not np.any(probes(_WIDTHS[-1])["change"]):
            return Audit("", (REPAIRED,), differentiable=OWN not in self._missing)  # A constant.

        def reaches(guide: Gradient, level: float) -> bool:
            """Whether `guide` passes both tests. On a plateau it need only point somewhere."""
            recovered = path[guide.name] @ path["change"] / (np.sum(path["change"] ** 2) + 1e-300)
            best = np.zeros(len(points))
            for width in _WIDTHS if 0.5 <= recovered <= 2 else ():
                found = probes(width)
                best = np.fmax(best, _correlations(found[guide.name], found["change"]))
                if width == _WIDTHS[-1]:
                    best[~found["change"].any(0) & (soft[f"{guide.name} size"] > 0)] = 1
                if _mostly(best >= level):
                    return True
            return False

        own, repaired = reaches(OWN, _EXACT), reaches(REPAIRED, _EXACT)
        steering: list[Gradient] = [
            guide for guide in (REPAIRED, OWN) if (soft[f"{guide.name} size"] > 0).any()
        ]
        fault = self._fault(own, clean, probes(_WIDTHS[0]), REPAIRED in steering)
        differentiable = OWN not in self._missing
        if repaired:
            return Audit(fault, (REPAIRED,), differentiable=differentiable)
        if own:
            return Audit(fault, tuple(reversed(steering)))
        trusted = any(reaches(guide, _USABLE) for guide in steering)
        if self._images.shape[1] <= LARGEST_ESTIMATED and not self._gives_only_labels():
            wide = per_value if threat.order == np.inf else threat.epsilon / len(points[0]) ** 0.5
            estimated = Estimated(float(np.clip(wide, 4 / 255, 0.3)))
            found = self._probes(points, estimated.width, self._gradient(estimated, points))
            trusted |= _mostly(_correlations(found["given"], found["change"]) >= _USABLE)
            steering.append(estimated)
        return Audit(fault, tuple(steering), False, trusted, differentiable)

    def _fault(
        self, own: bool, clean: dict[str, np.ndarray], near: dict[str, np.ndarray], repairs: bool
    ) -> str:
        if OWN in self._missing:
            return "does not exist"
        sizes = clean["own size"]
        for kind, bad in (("zero", sizes == 0), ("NaN or infinite", ~np.isfinite(sizes))):
            if bad.any():
                return f"is {kind} on {bad.sum()} of {len(bad)} images checked"
        if not own:
            return "does not predict how its answers change"
        if repairs and (_correlations(near["own"], near["repaired"]) < 0.999).any():
            return "leaves out a part of what the model computes"
        return ""

    def _probes(
        self, points: np.ndarray, width: float, given: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """The local test's measurements, each with a row a probe and a column an image."""
        rng, size = np.random.default_rng(1), points.shape[1]
        share, found = min(max(16 / size, 1 / 256), 0.5), []
        for _ in range(_PROBES):
            draws = rng.random(points.shape, np.float32)
            moves = np.where(draws < share, np.sign(draws - share / 2) * np.float32(width), 0)
            high, low = np.clip(points + moves, 0, 1), np.clip(points - moves, 0, 1)
            found.append(self._measure(points, high, low))
            if given is not None:
                found[-1]["given"] = np.sum(given * (high - low), 1)
        return {name: np.stack([each[name] for each in found]) for name in found[0]}

    def _path(self) -> dict[str, np.ndarray]:
        """The path test's measurements, one an image."""
        start, end = self._images, self._others
        offsets = np.random.default_rng(2).random((len(start), 1), np.float32)
        found = [
            self._measure(start + (index + offsets) / _PATH_POINTS * (end - start), end, start)
            for index in range(_PATH_POINTS)
        ]
        return {name: np.nan_to_num(np.mean([f[name] for f in found], 0)) for name in found[0]}

    def _gives_only_labels(self) -> bool:
        """Whether margins change in one jump as an image turns into another, pixel by pixel."""
        order = np.random.default_rng(3).random(self._images.shape)
        mixes = (np.where(order < t, self._others, self._images) for t in np.linspace(0, 1, 17))
        margins = [np.sum(self._logits(mix) * self._slope, 1) for mix in mixes]
        steps = np.abs(np.diff(margins, axis=0))
        return bool(np.sort(steps, 0)[-3:].sum() >= 0.9 * steps.sum())

    def _measure(self, *points: np.ndarray, softness: float = 0.0) -> dict[str, np.ndarray]:
        found = self._compiled((*points, self._slope), np.float32(softness))
        return {name: values.astype(np.float64) for name, values in found.items()}

    def _compare(self, batch: tuple[tf.Tensor, ...], softness: tf.Tensor) -> dict[str, tf.Tensor]:
        """The change of each margin from `low` to `high`, and what gradients at `points` predict.

        A stochastic model draws its noise once for all of this, so the noise hides nothing.
        """
        points, high, low, slope = batch
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(points)
            trace = Trace(self._model(), points)
        pull_backs: dict[Gradient, Callable[[tf.Tensor], Any]] = {
            REPAIRED: Repaired.of(trace, softness),
            OWN: functools.partial(tape.gradient, trace.output, points),
        }
        found = {"change": tf.reduce_sum((trace.again(high) - trace.again(low)) * slope, 1)}
        for guide, pull_back in pull_backs.items():
            try:
                gradient = tf.convert_to_tensor(pull_back(slope))
            except (LookupError, ValueError, TypeError, NotImplementedError) as error:
                _log.debug("The model has no %s gradient: %s", guide.name, error)
                self._missing.add(guide)
                gradient = tf.zeros_like(points)
            found[guide.name] = tf.reduce_sum(gradient * (high - low), 1)
            found[f"{guide.name} size"] = tf.reduce_sum(tf.abs(gradient), 1)
        return found

    def _gradient(self, guide: Gradient, points: np.ndarray) -> np.ndarray:
        compiled = parallel.Compiled(lambda batch: guide(self._model(), batch[0])[1](batch[1]))
        return np.asarray(compiled((points, self._slope)))

    def _model(self) -> LogitsFn:
        model, shape = self._classifier.frozen(), self._classifier.image_shape
        return lambda flat: model(tf.reshape(flat, [-1, *shape]))

    def _logits(self, flat: np.ndarray) -> np.ndarray:
        return self._classifier.logits(flat.reshape(-1, *self._classifier.image_shape))


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The cosine between each pair of columns, which is NaN if either is zero."""
    with np.errstate(invalid="ignore", divide="ignore"):
        lengths = np.linalg.norm(first, axis=0) * np.linalg.norm(second, axis=0)
        return np.asarray(np.sum(first * second, 0) / lengths)


def _mostly(passed: np.ndarray) -> bool:
    return bool(passed.mean() >= 7 / 8)
