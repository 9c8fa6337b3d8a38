"""Reads gin files, bindings and keywords into the plain settings of a job."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gin

from tf_robust import models
from tf_robust.ground.errors import InputError
from tf_robust.recipes import aims
from tf_robust.recipes.bindings import Bindings
from tf_robust.recipes.keywords import KEYWORDS
from tf_robust.runs.settings import IN_MEMORY, Experiment, Stage, paths_in


class Recipe(Bindings):
    """The files of `gin_file`, then the bindings of `gin_param`, then the other `keywords`.

    Gin's config is global, so making a recipe replaces the one before, and any of the caller's own.

    Attributes:
        overruled: The value that the keywords give to each binding that they stand for.
    """

    def __init__(self, keywords: Mapping[str, Any], default_file: str | None = None) -> None:
        self._keywords, self._objects, self.overruled = keywords, dict[str, Any](), {}
        for name, value in keywords.items():
            if not (binding := KEYWORDS[name].binding):
                continue
            if name in ("data", "norm", "epsilon", "patch") and len(value) == 1:
                (value,) = value
            is_zoo_name = name == "model" and isinstance(value, str) and value in models.ZOO
            stored = paths_in(value) if KEYWORDS[name].is_input and not is_zoo_name else value
            self.overruled[binding] = stored
            if IN_MEMORY in (stored if isinstance(stored, list) else [stored]):
                self._objects[binding] = value
        files = keywords.get("gin_file") or ([default_file] if default_file else [])
        super().__init__(files, keywords.get("gin_param", ()), self.overruled)

    def settings(self, kind: type[Any]) -> Any:
        """The bound values of a dataclass, with the objects that gin cannot hold put back."""
        found = gin.get_configurable(kind)()
        for binding, value in self._objects.items():
            owner, _, field = binding.partition(".")
            if owner == kind.__name__:
                setattr(found, field, value)
        return found

    def experiment(self) -> Experiment:
        experiment: Experiment = self.settings(Experiment)
        if _is_builder(experiment.model):
            experiment.builder = gin.get_configurable(experiment.model)
        elif models.names_backbone(experiment.model):
            builder = gin.get_configurable(models.pretrained)
            experiment.builder = functools.partial(builder, name=experiment.model)
        return experiment

    def training(self) -> tuple[Experiment, dict[str, Stage]]:
        """The settings of a run of `train`, and of each of its stages by name."""
        norms, radii = self._keywords.get("norm", ()), self._keywords.get("epsilon", ())
        if len(norms) > 1 or len(radii) > 1:
            raise InputError(
                "Training takes one --norm and one --epsilon. `evaluate` takes several."
            )
        if norms and norms[0].lower() != "linf" and not radii:
            raise InputError(
                f"--norm={norms[0]} needs an --epsilon, such as 0.5 for l2 or 12 for l1."
            )
        experiment = self.experiment()
        if experiment.model == "unet":
            raise InputError("This config trains a generator. Give it to `generate`.")
        stages = {name or "train": self.stage(name) for name in experiment.stages or [""]}
        aims.settle(experiment, stages, self._keywords)
        return experiment, stages

    def stage(self, scope: str = "") -> Stage:
        """The stage of a gin scope. Its trainer and optimizer take that scope's bindings too."""
        with gin.config_scope(scope or None):
            stage: Stage = self.settings(Stage)
        trainer, optimizer = (_in_scope(scope, f) for f in (stage.trainer, stage.optimizer))
        stage.trainer, stage.optimizer = trainer, optimizer
        return stage


def _in_scope(scope: str, function: Any) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        with gin.config_scope(scope or None):
            return function(*arguments, **options)

    return call


def _is_builder(name: Any) -> bool:
    if not isinstance(name, str):
        return False
    if name in models.ZOO:
        return True
    try:
        return name.isidentifier() and not Path(name).exists() and bool(gin.get_configurable(name))
    except ValueError:
        return False
