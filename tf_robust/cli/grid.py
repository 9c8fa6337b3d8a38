"""A sweep's grid, and the `train` command of each trial in it."""

import dataclasses
import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gin

from tf_robust.cli import shared
from tf_robust.cli.options import COMMANDS
from tf_robust.ground import files
from tf_robust.ground.errors import InputError

_MOST_TRIALS = 10_000
_FLAGS = COMMANDS["train"].flags()
_PATHS = {"data", "test_data", "proxy", "model", "shift", "corruption_data", "gin_file"}


@gin.configurable(module="tf_robust")
@dataclasses.dataclass
class Sweep:
    """What `--vary` and `--seeds` say, for a gin file to say."""

    vary: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    seeds: int = 1


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run. Its `point` has the value on each axis, and its `arguments` go to `train`."""

    point: dict[str, str]
    seed: int
    folder: Path
    arguments: list[str]

    @property
    def finished(self) -> bool:
        return (self.folder / "results.json").exists()

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def results(self) -> dict[str, Any] | None:
        return files.read_json(self.folder / "results.json") if self.finished else None


def trials(sweep: Sweep, options: SimpleNamespace) -> list[Trial]:
    """The whole grid with seed 0, then with seed 1, and so on."""
    given = {name: _listed(getattr(options, name, None)) for name in _FLAGS if name != "workdir"}
    axes = {key: _expanded(key, values, given) for key, values in sweep.vary.items()}
    axes |= map(parse_axis, options.vary or ())
    for key, values in axes.items():
        _check_axis(key, values)
    seeds = options.seeds or sweep.seeds
    if not 0 < (count := seeds * math.prod(map(len, axes.values()))) <= _MOST_TRIALS:
        raise InputError(f"A sweep has 1 to {_MOST_TRIALS:,} trials, not {count:,}.")
    found = []
    for seed, chosen in itertools.product(range(seeds), itertools.product(*axes.values())):
        point = dict(zip(axes, chosen, strict=True))
        folder = Path(options.workdir).resolve() / "trials" / f"{_name(point)}seed={seed}"
        arguments = [*_arguments(given, point), f"--seed={seed}", f"--workdir={folder}"]
        found.append(Trial(point, seed, folder, arguments))
    return found


def parse_axis(text: str) -> tuple[str, list[str]]:
    """KEY=A,B or KEY=[A,B]. Commas inside further brackets or quotes belong to a value."""
    key, _, listed = (part.strip() for part in text.partition("="))
    values = _split(listed)
    if len(values) == 1 and values[0].startswith("[") and values[0].endswith("]"):
        values = _split(values[0][1:-1])
    key = key.removeprefix("--")
    return key, values if "." in key or key.isupper() else [v.strip("'\"") for v in values]


def _split(text: str) -> list[str]:
    values, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|.""", text):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values if value.strip()]


def _check_axis(key: str, values: list[str]) -> None:
    if key in ("seed", "Experiment.seed"):
        raise InputError("A sweep varies the seed through --seeds, which takes their number.")
    if key in ("workdir", "gin_param") or not (key in _FLAGS or "." in key or key.isupper()):
        raise InputError(
            f"--vary takes a flag of `train` or a binding such as PGD.steps, not {key!r}."
        )
    if not values or len(set(values)) < len(values):
        raise InputError(
            f"{key} needs values that differ, as in --vary={key}=1,2. It has {values}."
        )


def _expanded(key: str, values: Sequence[Any], given: Mapping[str, list[Any]]) -> list[str]:
    """A value that starts with {FLAG} stands for one with each value of that flag."""
    found = []
    for value in map(str, values):
        if match := re.match(r"\{(\w+)\}", value):
            if not given.get(match[1]):
                raise InputError(
                    f"This sweep takes its values for {key} from --{match[1]}. Give it."
                )
            found += [f"{Path(each)}{value[match.end() :]}" for each in given[match[1]]]
        else:
            found.append(value)
    return found


def _arguments(given: Mapping[str, list[Any]], point: Mapping[str, str]) -> Iterator[str]:
    """A varied flag replaces the one given, but gin files and bindings add to those given."""
    flags = dict(given)
    for key, value in point.items():
        if key not in _FLAGS:
            flags["gin_param"] = [*flags["gin_param"], f"{key}={value}"]
        else:
            flags[key] = [*(flags[key] if key == "gin_file" else ()), value]
    for name, values in flags.items():
        yield from (f"--{name}={shared.absolute(v) if name in _PATHS else v}" for v in values)


def _name(point: Mapping[str, str]) -> str:
    """A folder's name. Where it has to drop characters, a hash keeps it apart from others."""
    text = "".join(f"{key}={value}," for key, value in point.items())
    safe = re.sub(r"[^A-Za-z0-9_.=,-]+", "_", text)[:120]
    return (
        text if safe == text else f"{safe}{hashlib.sha256(ascii(text).encode()).hexdigest()[:6]},"
    )


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
