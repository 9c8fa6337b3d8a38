"""Every trainer, set up so that its noise does not depend on the replica."""

import keras
import tensorflow as tf

from tf_robust import (
    MART,
    MEADA,
    PGD,
    TRADES,
    FlowMatching,
    LinearProbe,
    Linf,
    Madry,
    RoCL,
    Standard,
    augment,
    models,
    optimizers,
)
from tf_robust.trainers import PAR, SelfSupervisedMadry

from . import helpers

IMAGES, LABELS = helpers.blobs(9)
NOISELESS = PGD(Linf(0.03), steps=2, noise=0)


class Mirror(augment.ImageAugmentation):
    """Two views that differ, with no noise that would depend on the replica."""

    def __init__(self):
        self.calls = {}

    def apply(self, images, rng):
        self.calls[rng] = not self.calls.get(rng)
        return images if self.calls[rng] else images[:, ::-1]


class NoiselessFlow(FlowMatching):
    def views(self, batch, rng):
        time = tf.reduce_mean(batch.images[:, 0, 0], 1, keepdims=True)
        return batch._replace(fixed=(tf.sin(50 * batch.images), time, time > 0.4))


def rocl(model, **options):
    encoder = models.encoder_of(model)
    return RoCL(encoder, NOISELESS, augment=Mirror(), projector_sizes=(8, 4), **options)


MAKERS = {
    "standard": Standard,
    "madry": lambda model, **options: Madry(model, NOISELESS, **options),
    "trades": lambda model, **options: TRADES(model, NOISELESS, attack_divergence=False, **options),
    "mart_awp": lambda model, **options: MART(
        model, NOISELESS, weight_perturbation=0.01, **options
    ),
    "me_ada": lambda model, **options: MEADA(
        model, rounds_after=[1], steps=2, keep_floats=True, **options
    ),
    "par": PAR,
    "rocl": rocl,
    "rocl_paper": lambda model, **options: rocl(model, formula="paper", **options),
    "linear": LinearProbe,
    "self_supervised": lambda model, **options: SelfSupervisedMadry(
        model, NOISELESS, augment=Mirror(), **options
    ),
    "flow": NoiselessFlow,
}
ON_WORKERS = ("madry", "mart_awp", "me_ada", "rocl", "linear", "flow")
"""One trainer for each way in which replicas exchange data. Workers are slow to trace them all."""


def train(scope, name, data=(IMAGES[:8], LABELS[:8]), synchronized=True, **options):
    keras.utils.set_random_seed(0)
    with scope:
        model = models.unet(helpers.SHAPE, 3, widths=(4,)) if name == "flow" else helpers.convnet()
        model.trainable_weights[0].regularizer = keras.regularizers.L2(0.1)
        trainer = MAKERS[name](
            model, precision="float32", synchronized=synchronized, average_decay=0.5
        )
        trainer.compile(optimizers.SGD(0.02, weight_decay=0.1), **{"jit_compile": False, **options})
    return model, trainer.fit(*data, batch_size=8, epochs=2, verbose=0).history
