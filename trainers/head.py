"""Fits a fresh last layer to a pretrained network, before training moves the rest."""

import keras
import numpy as np
import scipy.optimize
import scipy.special

from tf_robust import models, runtime
from tf_robust.data import Pool
from tf_robust.network import Network
from tf_robust.runtime import parallel

_MOST_IMAGES = 10_000
_PENALTY = 10.0
"""The precision of a Gaussian prior on the weights, for features of unit variance."""


def fit_head(model: keras.Model, pool: Pool) -> None:
    """Sets the last dense layer of `model` by logistic regression on the features of `pool`.

    The gradients of a random head would wreck the pretrained features in the first steps.
    """
    head, pool = models.last_dense(model), pool.first(_MOST_IMAGES)
    network = Network(model, pool.image_shape)
    encode = parallel.Compiled(lambda images: network.frozen_with_input_of(head)(images)[1])
    chunks = pool.chunks(runtime.current().images_at_once(pool.image_shape))
    features = np.concatenate([encode(pool.floats(rows)) for rows in chunks])
    head.set_weights(logistic_regression(features, pool.require_labels(), head.units))


def logistic_regression(features: np.ndarray, labels: np.ndarray, classes: int) -> list[np.ndarray]:
    """The kernel and the bias that minimise the summed cross-entropy and the prior's penalty."""
    mean = features.mean(0, dtype=np.float64)
    scale = (features - mean).std() or 1.0
    inputs = np.hstack([(features - mean) / scale, np.ones((len(features), 1))])
    targets = np.eye(classes)[labels]

    def loss_and_slope(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(-1, classes)
        logs = scipy.special.log_softmax(inputs @ weights, 1)
        loss = _PENALTY * np.square(weights).sum() / 2 - (targets * logs).sum()
        return loss, (_PENALTY * weights + inputs.T @ (np.exp(logs) - targets)).ravel()

    start = np.zeros(inputs.shape[1] * classes)
    found = scipy.optimize.minimize(
        loss_and_slope, start, jac=True, method="L-BFGS-B", options={"maxiter": 200}
    )
    weights = found.x.reshape(-1, classes)
    kernel = weights[:-1] / scale
    return [kernel, weights[-1] - mean @ kernel]
