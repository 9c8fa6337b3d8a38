"""Searches for one image's worst rotation and shift. A grid beats gradients at this."""

import itertools

import numpy as np
import tensorflow as tf

from tf_robust import losses
from tf_robust.attacks.search import Noise, Search, SearchState, keep_better
from tf_robust.network import LogitsFn

_GRIDS = ((3, 3), (7, 3), (7, 5), (31, 5))
"""Angles and shifts a side, from coarse to fine. The last is that of Engstrom et al. (2019)."""


class PoseSearch(Search):
    """Tries a grid of poses, then poses between its points, and then some near the worst so far.

    The grid starts with the extremes, which break most of the images that can be broken. The
    `candidate` is a pose, as `Spatial` defines it, and not an image.
    """

    longest_chunk = 128

    def plan(self, iterations: int, rng: np.random.Generator) -> np.ndarray:
        """Each row: a pose, and whether it is added to the worst so far.

        The grid is always whole. `iterations` is the number of poses that follow it.
        """
        free = np.array([self.threat.rotation, *[self.threat.translation] * 2]) > 0
        grid: dict[tuple[float, ...], None] = {}
        for angles, shifts in _GRIDS:
            axes = [np.linspace(-1, 1, count).round(6) for count in (angles, shifts, shifts)]
            poses = np.array(list(itertools.product(*axes))) * free
            grid |= dict.fromkeys(map(tuple, poses[np.argsort(-np.abs(poses).sum(1))]))
        scattered = rng.uniform(-1.2, 1.2, (iterations // 2, 3))
        # Whole pixels leave an image sharp, which the shifts of a grid seldom do.
        pixels = self.threat.translation * np.array(self.shape[1::-1])
        whole = np.trunc(scattered[::2, 1:].clip(-1, 1) * pixels)
        scattered[::2, 1:] = whole / np.maximum(pixels, 1e-9)
        widths = np.geomspace(0.4, 0.02, iterations // 2)[:, None]
        nearby = rng.normal(size=(len(widths), 3)) * widths
        poses = np.concatenate([list(grid), scattered, nearby]) * free
        return np.column_stack([poses, np.arange(len(poses)) >= len(poses) - len(nearby)])

    def start(self, problem: SearchState, noise: Noise) -> SearchState:
        return {"candidate": np.zeros((len(noise), 3), np.float32)}

    def step(self, logits_fn: LogitsFn, state: SearchState, row: tf.Tensor) -> SearchState:
        poses = tf.clip_by_value(row[:3] + row[3] * state["candidate"], -1.0, 1.0)
        moved = self.fuse(self.threat.posed)(tf.reshape(state["images"], [-1, *self.shape]), poses)
        margin = losses.margin(logits_fn(moved), state["labels"])
        # The verifier counts an answer of NaN as wrong, so it has to be shown any such pose.
        return keep_better(state, poses, tf.where(tf.math.is_nan(margin), np.inf, margin))
