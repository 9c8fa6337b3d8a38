"""A sweep's grid, and the `train` command of each trial in it."""

import dataclasses
import hashlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tf_robust.ground.errors import InputError
from tf_robust.recipes.keywords import KEYWORDS, TRAIN
from tf_robust.runs.folder import RunFolder
from tf_robust.runs.scheduler import Trial
from tf_robust.runs.settings import paths_in

_MOST_TRIALS = 10_000


@dataclasses.dataclass
class Sweep:
    """The grid of a sweep as a gin file gives it, in place of `vary` and `seeds`."""

    vary: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    seeds: int = 1


def trials(sweep: Sweep, keywords: Mapping[str, Any]) -> list[tuple[Trial, dict[str, Any]]]:
    """Each trial with its keywords for `train`: the whole grid with seed 0, then 1, and so on."""
    given = {name: _listed(keywords.get(name)) for name in TRAIN if name != "workdir"}
    axes = {key: _expanded(key, values, given) for key, values in sweep.vary.items()}
    axes |= map(parse_axis, keywords.get("vary") or ())
    for key, values in axes.items():
        _check_axis(key, values)
    seeds = keywords.get("seeds") or sweep.seeds
    if not 0 < (count := seeds * math.prod(map(len, axes.values()))) <= _MOST_TRIALS:
        raise InputError(f"A sweep has 1 to {_MOST_TRIALS:,} trials, not {count:,}.")
    found, parent = [], RunFolder(keywords["workdir"]).trials.resolve()
    for seed, chosen in itertools.product(range(seeds), itertools.product(*axes.values())):
        point = dict(zip(axes, chosen, strict=True))
        folder = RunFolder(parent / f"{_name(point)}seed={seed}")
        own = _keywords(given, point)
        own |= {"seed": [seed], "workdir": [folder.path]}
        flags = [f"--{name}={value}" for name, values in own.items() for value in values]
        single = {name: v if KEYWORDS[name].repeats else v[0] for name, v in own.items() if v}
        found.append((Trial(point, folder, flags), single))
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
    if key in ("workdir", "gin_param") or not (key in TRAIN or "." in key or key.isupper()):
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


def _keywords(given: Mapping[str, list[Any]], point: Mapping[str, str]) -> dict[str, list[Any]]:
    """A varied flag replaces the one given, but gin files and bindings add to those given."""
    flags = dict(given)
    for key, value in point.items():
        if key not in TRAIN:
            flags["gin_param"] = [*flags["gin_param"], f"{key}={value}"]
        else:
            flags[key] = [*(flags[key] if key == "gin_file" else ()), value]
    return {name: paths_in(v) if KEYWORDS[name].is_input else v for name, v in flags.items()}


def _name(point: Mapping[str, str]) -> str:
    """A folder's name. Where it has to drop characters, a hash keeps it apart from others."""
    text = "".join(f"{key}={value}," for key, value in point.items())
    safe = re.sub(r"[^A-Za-z0-9_.=,-]+", "_", text)[:120]
    return (
        text if safe == text else f"{safe}{hashlib.sha256(ascii(text).encode()).hexdigest()[:6]},"
    )


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
