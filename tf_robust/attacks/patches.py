"""Searches for the place and content of one image's worst patch, by gradients and by queries."""

import numpy as np
import tensorflow as tf

from tf_robust import losses
from tf_robust.attacks.annealed import Annealed
from tf_robust.attacks.search import Noise, Search, SearchState, averaged, keep_better
from tf_robust.ground import rows
from tf_robust.network import LogitsFn
from tf_robust.threats import Patch, finite

STEEPEST = -1
"""As a corner, asks for the place where the gradient at the clean image promises most."""

_MOMENTUM = 0.5
_MOVE_EVERY = 5


class PatchAscent(Annealed):
    """Climbs a margin inside a square that stays where it starts.

    The problem gives each square's `corner`, or else a `start` that has a patch on it already.
    """

    def plan(self, iterations: int, rng: np.random.Generator) -> np.ndarray:
        """Each row: the gradient's softness, the step, and whether this is the first row."""
        done = np.linspace(0, 1, iterations + 1)
        softness, steps = self.course.softness * (1 - done) ** 3, self.course.step * (1.05 - done)
        return np.column_stack([softness, steps, done == 0])

    def start(self, problem: SearchState, noise: Noise) -> SearchState:
        corner, point = _placed(self.threat, self.shape, problem, noise)
        reach = np.full(len(point), -np.inf, np.float32)
        return {"corner": corner, "point": point, "heading": np.zeros_like(point), "reach": reach}

    def step(self, logits_fn: LogitsFn, state: SearchState, row: tf.Tensor) -> SearchState:
        point, corner = state["point"], state["corner"]

        def draw() -> tuple[tf.Tensor, ...]:
            logits, pull_back = self.gradient(logits_fn, point, row[0])
            slope, margin, reach = self._judge(logits, state["labels"], state["targets"])
            return finite(pull_back(slope)), margin, reach

        def steepest() -> tf.Tensor:
            shaped = (tf.reshape(flat, [-1, *self.shape]) for flat in (gradient, point))
            best = self.threat.best_corners(self.threat.gains(*shaped))
            return tf.where(corner == STEEPEST, best, corner)

        gradient, margin, reach = averaged(draw, self._draws)
        step = tf.where(corner[:, :1] == STEEPEST, 1.0, row[1])
        corner = tf.cond(row[2] > 0, steepest, lambda: corner)
        gradient *= tf.cast(_inside(self.threat, self.shape, corner), tf.float32)
        gradient = tf.math.divide_no_nan(gradient, rows.largest(tf.abs(gradient)))
        heading = _MOMENTUM * state["heading"] + gradient
        return {
            **keep_better(state, point, margin),
            "point": tf.clip_by_value(point + step * tf.sign(heading), 0.0, 1.0),
            "corner": corner,
            "heading": heading,
            "reach": tf.where(reach > state["reach"], reach, state["reach"]),
        }


class SparseRS(Search):
    """Sparse-RS (Croce et al. 2022), which needs scores but no gradients.

    By turns it moves the patch, or paints a square of it in a pure colour, and keeps the change if
    the margin improves. Both kinds of change shrink as the search goes on.
    """

    longest_chunk = 256

    def plan(self, iterations: int, rng: np.random.Generator) -> np.ndarray:
        """Each row: the move down and across, a square's side and corner, and its colour.

        The first row changes nothing, and so scores the starting point.
        """
        side, count = self.threat.side(self.shape), iterations + 1
        left = 1 - np.arange(count) / count
        moving = np.arange(count) % _MOVE_EVERY == 1
        furthest = np.maximum(0.75 * np.outer(left**3, self.shape[:2]), 1).astype(int)
        moves = rng.integers(-furthest, furthest + 1) * moving[:, None]
        sides = np.maximum(np.rint(0.6 * side * left**3), 1).astype(int) * ~moving
        sides[0] = 0
        corners = rng.integers(side - sides + 1, size=(2, count))
        return np.column_stack(
            [moves, sides, *corners, rng.integers(2, size=(count, self.shape[2]))]
        )

    def start(self, problem: SearchState, noise: Noise) -> SearchState:
        places = self.threat.places(self.shape)
        anywhere = {"corner": np.array([rng.integers(places) for rng in noise])}
        corner, point = _placed(self.threat, self.shape, anywhere | problem, noise)
        return {"corner": corner, "candidate": point}

    def step(self, logits_fn: LogitsFn, state: SearchState, row: tf.Tensor) -> SearchState:
        whole, current = (
            tf.cast(row[:5], tf.int32),
            tf.reshape(state["candidate"], [-1, *self.shape]),
        )
        last = np.subtract(self.threat.places(self.shape), 1).astype(np.int32)
        corner = tf.minimum(tf.maximum(state["corner"] + whole[:2], 0), last)

        def moved() -> tf.Tensor:
            shifted, back = current, state["corner"] - corner
            for axis, length in enumerate(self.shape[:2]):
                lines = (tf.range(length) + back[:, axis, None]) % length
                shifted = tf.gather(shifted, lines, axis=axis + 1, batch_dims=1)
            inside = _inside(self.threat, self.shape, corner)
            return tf.where(inside, tf.reshape(shifted, tf.shape(inside)), state["images"])

        def painted() -> tf.Tensor:
            inside = _flat(Patch.square(corner + whole[3:], whole[2], self.shape), self.shape)
            return tf.where(inside, tf.tile(row[5:], [np.prod(self.shape[:2])]), state["candidate"])

        proposal = tf.cond(whole[2] > 0, painted, moved)
        proposal = tf.ensure_shape(proposal, state["images"].shape)
        margin = losses.margin(logits_fn(proposal), state["labels"])
        corner = rows.select(margin > state["score"], corner, state["corner"])
        return {**keep_better(state, proposal, margin), "corner": corner}


def _placed(
    patch: Patch, shape: tuple[int, ...], problem: SearchState, noise: Noise
) -> tuple[np.ndarray, np.ndarray]:
    """Each first corner and flat image: those of the `start`, or else with random content."""
    images, side = problem["images"].reshape(-1, *shape), patch.side(shape)
    if "start" in problem:
        changed = (problem["start"].reshape(images.shape) != images).any(3)
        first = np.column_stack([changed.any(2).argmax(1), changed.any(1).argmax(1)])
        corners = np.minimum(first, np.subtract(patch.places(shape), 1))
        return corners.astype(np.int32), problem["start"]
    points = images.copy()
    for point, (top, left), rng in zip(points, problem["corner"], noise, strict=True):
        if top != STEEPEST:
            point[top : top + side, left : left + side] = rng.random((side, side, shape[2]))
    return problem["corner"].astype(np.int32), points.reshape(len(points), -1)


def _inside(patch: Patch, shape: tuple[int, ...], corners: tf.Tensor) -> tf.Tensor:
    return _flat(patch.covers(corners, shape), shape)


def _flat(mask: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    return tf.reshape(tf.concat([mask] * shape[2], 3), [-1, np.prod(shape)])
