"""The targeted Fast Adaptive Boundary attack (Croce and Hein 2020)."""

import numpy as np
import tensorflow as tf

from tf_robust import losses
from tf_robust.attacks.search import Noise, Search, SearchState, keep_better
from tf_robust.ground import rows
from tf_robust.network import LogitsFn
from tf_robust.threats import finite

_OVERSHOOT = 1.05
_STEP_BACK = 0.9
_MOST_PULL = 0.1


class FAB(Search):
    """Steps onto the linearised boundary with the target class, leaning towards the clean image.

    It looks for the nearest adversarial image, so the score is the radius minus its distance.
    """

    def plan(self, iterations: int, rng: np.random.Generator) -> np.ndarray:
        return np.zeros((iterations, 1))

    def start(self, problem: SearchState, noise: Noise) -> SearchState:
        return {"point": problem["images"]}

    def step(self, logits_fn: LogitsFn, state: SearchState, row: tf.Tensor) -> SearchState:
        logits, pull_back = self.gradient(logits_fn, state["point"])
        classes = logits.shape[-1]
        contrast = tf.one_hot(state["targets"], classes) - tf.one_hot(state["labels"], classes)
        normal = pull_back(contrast)
        point = self.fuse(self._cross)(state["point"], state["images"], normal, logits * contrast)
        changes: SearchState = self.fuse(self._settle)(state, point, logits_fn(point))
        return changes

    def _cross(
        self, point: tf.Tensor, images: tf.Tensor, normal: tf.Tensor, terms: tf.Tensor
    ) -> tf.Tensor:
        normal, lead = finite(normal), rows.total(terms)
        lead_at_image = lead + rows.total(normal * (images - point))
        near = self.threat.reach(point, normal, -lead)
        far = self.threat.reach(images, normal, -lead_at_image)
        near_length, far_length = (tf.maximum(self.threat.length(m), 1e-8) for m in (near, far))
        pull = tf.minimum(near_length / (near_length + far_length), _MOST_PULL)
        crossed = (1 - pull) * (point + _OVERSHOOT * near) + pull * (images + _OVERSHOOT * far)
        return tf.clip_by_value(crossed, 0.0, 1.0)

    def _settle(self, state: SearchState, point: tf.Tensor, logits: tf.Tensor) -> SearchState:
        margin = losses.margin(logits, state["labels"])
        move = point - state["images"]
        slack = state["radius"] - tf.reshape(self.threat.length(move), [-1])
        return {
            **keep_better(state, point, tf.where(margin > 0, slack, -np.inf)),
            "point": rows.select(margin > 0, state["images"] + _STEP_BACK * move, point),
        }
