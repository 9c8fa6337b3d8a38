"""Works out which threats a run trains against, from its recipe and its keywords."""

from collections.abc import Mapping
from typing import Any

import gin

from tf_robust.attacks import PGD, PatchPGD, WorstOfK
from tf_robust.attacks.training import as_attack, parts
from tf_robust.ground.errors import InputError
from tf_robust.recipes import registry
from tf_robust.runs.settings import Experiment, Stage
from tf_robust.threats import Ball, Patch, Spatial, Threat


def settle(experiment: Experiment, stages: Mapping[str, Stage], given: Mapping[str, Any]) -> None:
    """Adds the threats that keywords name to each attack, and to the closing evaluation.

    A patch or a pose takes the place of the recipe's ball, unless a ball is named too.
    """
    if len(given.get("patch", ())) > 1:
        raise InputError("Training takes one --patch. `evaluate` takes several.")
    named: dict[Any, Any] = {}
    if "patch" in given:
        named[PatchPGD] = Patch
    if given.keys() & {"rotation", "translation"}:
        named[WorstOfK] = Spatial
    has_ball = bool(given.keys() & {"norm", "epsilon"})
    threats: list[Threat] = [gin.get_configurable(kind)() for kind in named.values()]
    for stage in (stage for stage in stages.values() if stage.attack is not None):
        own = parts(as_attack(stage.attack))  # type: ignore[arg-type]
        kept = [part for part in own if has_ball or not (named and isinstance(part, PGD))]
        wanted = named | ({PGD: registry.threat} if has_ball else {})
        kept += [
            gin.get_configurable(attack)(threat=gin.get_configurable(kind)())
            for attack, kind in wanted.items()
            if not any(isinstance(part, attack) for part in kept)
        ]
        stage.attack = as_attack(kept)
        threats += [part.threat for part in kept]
    if all(isinstance(threat, Ball) for threat in threats):
        if experiment.threats is None or "epsilon" in given:
            experiment.threats = [gin.get_configurable(registry.threat)()]
    elif experiment.threats is None or named or has_ball:
        balls = [gin.get_configurable(registry.threat)()] if has_ball else []
        experiment.threats = list(dict.fromkeys([*balls, *threats]))
