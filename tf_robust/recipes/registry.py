"""Everything that a gin file can name. Importing this module registers it."""

from collections.abc import Callable
from typing import Any

import gin
import keras

from tf_robust import attacks, augment, models, optimizers, proxies, schedules, threats, trainers
from tf_robust.recipes.grid import Sweep
from tf_robust.runs.ranking import Judging
from tf_robust.runs.settings import Experiment, Samples, Stage


def threat(norm: str = "linf", epsilon: float | str = "8/255") -> threats.Ball:
    """The run's threat, which `--norm` and `--epsilon` set."""
    return threats.parse(norm, epsilon)


def register(
    *configurables: Callable[..., Any], prefix: str = "", given: tuple[str, ...] = ()
) -> None:
    """`given` names the parameters that the command supplies, which no binding may set."""
    for each in configurables:
        gin.register(prefix + each.__name__, module="tf_robust", denylist=list(given) or None)(each)


register(Experiment, Stage, Samples, Judging, Sweep)
register(threat, attacks.PGD, attacks.FGSM, attacks.NFGSM)
register(threats.Patch, threats.Spatial, attacks.PatchPGD, attacks.WorstOfK)
register(
    schedules.piecewise, schedules.triangle, schedules.cosine, schedules.step_decay, schedules.Ramp
)
register(*(getattr(augment, name) for name in augment.__all__ if not name.endswith("Augmentation")))
register(*trainers.OBJECTIVES, given=("model",))
register(*models.ZOO.values(), models.unet, given=("image_shape", "classes"))
register(proxies.Sampler, given=("generator",))
register(
    *(
        optimizers.SGD,
        optimizers.LARS,
        optimizers.Muon,
        keras.optimizers.Adam,
        keras.optimizers.AdamW,
    ),
    given=("learning_rate",),
)
register(
    *(
        getattr(keras.layers, name)
        for name in dir(keras.layers)
        if name.startswith("Rand") or name in ("AugMix", "CutMix", "MixUp", "GaussianNoise")
    ),
    prefix="Keras",
)
