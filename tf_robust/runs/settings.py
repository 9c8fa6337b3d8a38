"""The settings of a job, as plain objects. A recipe fills them in from gin files and keywords."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from tf_robust.attacks.training import AttackLike
from tf_robust.data.opening import DataSettings
from tf_robust.ground.errors import InputError
from tf_robust.schedules import Ramp, Schedule
from tf_robust.threats import Threat

IN_MEMORY = "(in memory)"
"""Stands in stored settings for data or a model that was passed as an object."""


@dataclasses.dataclass
class Experiment(DataSettings):
    """The data, the network and the closing evaluation. docs/configs.md describes each field.

    Attributes:
        builder: Makes the network from an image shape and a number of classes, if `model` names
            one of the zoo.
    """

    proxy: Sequence[Any] = ()
    proxy_test_examples: int | None = None
    model: Any = "resnet18"
    pixels: str | None = None
    classes: str | Sequence[str] | None = None
    new_head: bool = False
    fit_head: bool = False
    max_clean_drop: float | None = None
    bayesian: bool = False
    stages: Sequence[str] = ()
    seed: int = 0
    smoothing: Callable[..., Any] | None = None
    threats: Sequence[Threat] | None = None
    suite: str = "fast"
    limit: int | None = None
    shifts: Sequence[Any] = ()
    corruptions: bool | str = False
    require: Sequence[str] = ()
    builder: Callable[..., Any] | None = dataclasses.field(default=None, init=False)

    def inputs_key(self) -> list[Any]:
        """The settings that decide which images and which model a run starts from."""
        others = ("seed", "stages", "smoothing", "threats", "suite", "limit", "builder")
        return [value for name, value in vars(self).items() if name not in others]

    def sources(self) -> list[Any]:
        """All the data that the experiment names."""
        training = self.data if isinstance(self.data, list) else [self.data]
        return [*training, self.test_data, self.corruptions, *self.proxy, *self.shifts]


@dataclasses.dataclass
class Stage:
    """One call of `fit`. docs/configs.md describes each field."""

    trainer: Callable[..., Any] | None = None
    attack: AttackLike | None = None
    ramp: Ramp | None = None
    weight_perturbation: float | None = None
    augment: Any = ()
    label_smoothing: float = 0.0
    balance_classes: bool = False
    average_share: float | None = None
    average_decay: float | None = None
    precision: str = "auto"
    synchronized: bool = False

    optimizer: Callable[..., Any] | None = None
    learning_rate: float = 1e-3
    finetune_factor: float = 1.0
    rate_is_for: int | None = None
    schedule: Schedule | None = None
    epochs: int = 1
    steps_per_epoch: int | None = None
    batch_size: int | None = 128

    trains: str = "all"
    data: str | None = None
    examples: int | None = None
    real_share: float | None = None
    proxy_weights: Sequence[float] | None = None
    proxy_examples: int | None = None

    select: str = "last"
    validate_every: int = 1
    checkpoint_minutes: float = 10.0

    def __post_init__(self) -> None:
        if self.trainer is None or self.optimizer is None:
            raise InputError(
                "The config sets no Stage.trainer or no Stage.optimizer. Build on a bundled one: "
                "--gin_file=madry --gin_file=yours.gin."
            )
        for name, choices in (
            ("select", ("robust", "clean", "last")),
            ("trains", ("all", "encoder", "head")),
        ):
            if getattr(self, name) not in choices:
                raise InputError(
                    f"Stage.{name} must be one of {choices}, not {getattr(self, name)!r}."
                )
        optional = ("batch_size", "steps_per_epoch", "proxy_examples")
        for name in ("epochs", "validate_every", *optional):
            value = getattr(self, name)
            if not ((isinstance(value, int) and value > 0) or (value is None and name in optional)):
                raise InputError(f"Stage.{name} must be a whole number from 1, not {value!r}.")
        if self.average_share is not None and self.average_decay is not None:
            raise InputError("Set one of Stage.average_share and Stage.average_decay to None.")


@dataclasses.dataclass
class Samples:
    """What `generate` makes. Its keywords of the same names describe the fields."""

    count: int | None = None
    label_with: Any = None
    keep: float = 1.0
    scores: str | None = None

    def __post_init__(self) -> None:
        if self.count is not None and not (isinstance(self.count, int) and self.count > 0):
            raise InputError(f"Samples.count must be a whole number from 1, not {self.count!r}.")
        if not 0 < self.keep <= 1:
            raise InputError(f"--keep is a share above 0 and at most 1, unlike {self.keep}.")
        if self.keep < 1 and not (self.label_with or self.scores):
            raise InputError("--keep needs --label_with or --scores, to say which are best.")
        if self.scores and self.keep == 1:
            raise InputError("--scores needs --keep, the share of the images to keep.")


@dataclasses.dataclass(frozen=True)
class Config:
    """The record of a job's settings that its run folder keeps.

    Attributes:
        text: Every value that the job uses, as a gin file.
        modules: The source of each of the user's modules that the file imports, by name.
        digests: Identifies those modules, whatever their comments and layout.
        changes_since: Given an earlier `text`, lists the differences that forbid resuming.
    """

    text: str
    modules: Mapping[str, bytes]
    digests: Mapping[str, str]
    changes_since: Callable[[str], list[str]]


def paths_in(setting: Any) -> Any:
    """`setting` as it is stored: paths are absolute, and an object in memory is `IN_MEMORY`."""
    if isinstance(setting, list):
        return list(map(paths_in, setting))
    if isinstance(setting, str | os.PathLike):
        is_path = setting not in ("", "demo") and Path(setting).exists()
        return str(Path(setting).resolve()) if is_path else os.fspath(setting)
    is_plain = all(
        isinstance(leaf, int | float | str | None) for leaf in keras.tree.flatten(setting)
    )
    return setting if is_plain else IN_MEMORY


def as_typed(setting: Any) -> list[str] | None:
    """`setting` as it would stand in a command, or None if it is an object in memory."""
    paths = setting if isinstance(setting, list) else [setting]
    if not all(isinstance(path, str | os.PathLike) and path != IN_MEMORY for path in paths):
        return None
    return list(map(os.fspath, paths))
