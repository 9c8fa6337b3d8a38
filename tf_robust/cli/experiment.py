"""What a gin file describes: one experiment, in one or more stages."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import gin

from tf_robust.attacks import PGD
from tf_robust.data.opening import DataSettings
from tf_robust.ground.errors import InputError
from tf_robust.schedules import Ramp, Schedule
from tf_robust.threats import Threat


@gin.configurable(module="tf_robust")
@dataclasses.dataclass
class Experiment(DataSettings):
    """The data, the network and the closing evaluation. docs/configs.md describes each field."""

    proxy: Sequence[str] = ()
    proxy_test_examples: int | None = None
    model: str = "resnet18"
    pixels: str | None = None
    new_head: bool = False
    bayesian: bool = False
    stages: Sequence[str] = ()
    seed: int = 0
    smoothing: Callable[..., Any] | None = None
    threats: Sequence[Threat] | None = None
    suite: str = "fast"
    limit: int | None = None
    shifts: Sequence[str] = ()
    corruptions: bool | str = False


@gin.configurable(module="tf_robust")
@dataclasses.dataclass
class Stage:
    """One call of `fit`. docs/configs.md describes each field."""

    trainer: Callable[..., Any] | None = None
    attack: PGD | None = None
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
