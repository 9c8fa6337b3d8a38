"""Trains every trainer of `replicated.ON_WORKERS` as one of the workers that TF_CONFIG names."""

import sys

import numpy as np

from tf_robust.runtime import cluster

from . import replicated

if __name__ == "__main__":
    strategy = cluster.default_strategy()
    for name in replicated.ON_WORKERS:
        model, history = replicated.train(strategy.scope(), name)
        np.savez(f"{sys.argv[1]}_{name}.npz", *model.get_weights(), loss=history["loss"])
