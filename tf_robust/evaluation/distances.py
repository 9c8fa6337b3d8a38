"""Looks for each image's smallest adversarial distance. What it finds is an upper bound."""

import numpy as np

from tf_robust.evaluation.driver import Driver
from tf_robust.threats import L1

NAME = "distance search"

_TARGETS = 3
_ROUNDS = 6
_LINE_STEPS = 10


def shrink(driver: Driver, rows: np.ndarray) -> None:
    """Brings the ledger's examples for `rows` as near to their images as it can.

    FAB is exact on smooth models, and fails on ones that mask gradients. So APGD goes on to
    bisect each image's radius, and a last search along the line to the image takes up the slack.
    """
    ledger, attacks = driver.ledger, driver.attacks
    rows = rows[ledger.distance[rows] > 0]
    targets = driver.rivals[rows, :_TARGETS].T
    driver.run(NAME, attacks.short_fab, 8, np.tile(rows, len(targets)), 0.0, targets.ravel())

    threat = ledger.threats[-1]
    iterations = 30 if isinstance(threat, L1) else 15
    low = np.zeros(len(rows))
    for round_number in range(_ROUNDS):
        high = ledger.distance[rows]
        radius = np.minimum((low + high) / 2, np.maximum(2 * low, 2 * threat.epsilon))
        # Trying the rival that is known to work, and any rival, by turns.
        known = (ledger.prediction[rows] != ledger.labels[rows]) & (round_number % 2 == 1)
        aims = np.where(known, ledger.prediction[rows], -1)
        scores = driver.run(NAME, attacks.short_apgd, iterations, rows, radius, aims, round_number)
        low = np.where(np.isposinf(scores), np.minimum(low, ledger.distance[rows] / 2), radius)

    if not ledger.classifier.stochastic:
        for part in driver.batches(len(rows := rows[np.isfinite(ledger.distance[rows])])):
            _line_search(driver, rows[part])


def _line_search(driver: Driver, rows: np.ndarray) -> None:
    images = driver.ledger.images[rows]
    moves = driver.ledger.adversarial[rows] - images
    low = np.zeros((len(rows), 1, 1, 1), np.float32)
    high = np.ones((len(rows), 1, 1, 1), np.float32)
    for _ in range(_LINE_STEPS):
        middle = (low + high) / 2
        wrong = driver.ledger.submit(rows, np.clip(images + middle * moves, 0, 1), NAME)
        low[~wrong], high[wrong] = middle[~wrong], middle[wrong]
