"""What later commands read from the folder of a `train` run."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_robust import data, threats
from tf_robust.cli import run_folder, shared
from tf_robust.cli.experiment import Experiment
from tf_robust.data import shards, splits
from tf_robust.data.opening import open_splits
from tf_robust.evaluation import Surrogate
from tf_robust.ground import files
from tf_robust.ground.errors import InputError
from tf_robust.network import stored

_DATA_FIELDS = ("data", "test_data", "examples", "only_classes")

_log = logging.getLogger(__name__)


def notes(experiment: Experiment, opened: data.Splits) -> dict[str, Any]:
    """What `train` records for the functions below."""
    return {
        "threats": [[threat.norm, threat.epsilon] for threat in experiment.threats or ()],
        "data": {name: shared.absolute(getattr(experiment, name)) for name in _DATA_FIELDS},
        "train_images": _images_digest(opened),
    }


def write_histories(folder: Path, stages: dict[str, list[dict[str, float]]]) -> None:
    files.write_json(folder / "history.json", {"stages": stages})


def test_images(
    model: Path, sources: Sequence[str] | None, shape: Sequence[int] | None
) -> data.Pool:
    """The images to evaluate `model` on: `sources`, or else the test images of its run.

    Where `sources` is what the run trained on, only the part that it held out is a fair test.
    """
    folder = _run_of(model)
    if folder is not None:
        record = run_folder.record(folder)
        settings = record["data"]
        trained_on = [settings["data"]] if isinstance(settings["data"], str) else settings["data"]
        if not sources or shared.absolute(list(sources)) == trained_on:
            opened = open_splits(Experiment(**settings), shape)
            if _images_digest(opened) != record["train_images"]:
                raise InputError(
                    f"The data has changed since {folder} trained on it, so the images that it "
                    "held out cannot be told apart. Give --data that it has never seen."
                )
            _log.info("Using the test images that the run held out.")
            return opened.for_testing()
    if not sources:
        raise InputError("`evaluate` needs --data, unless --model is a run folder.")
    pool = data.load(sources[0] if len(sources) == 1 else sources, shape).for_testing()
    return _unseen(pool, folder) if folder and (folder / shards.SEEN).exists() else pool


def chosen_threats(
    norms: Sequence[str] | None, radii: Sequence[str] | None, model: str | None
) -> list[threats.Threat]:
    """What --norm and --epsilon ask for, completed from the run of `model` or the defaults."""
    folder = _run_of(Path(model)) if model else None
    known = run_folder.record(folder)["threats"] if folder else []
    if not radii:
        chosen = [threats.parse(*pair) for pair in known or [("linf", 8 / 255)]]
        if norms and {threat.norm for threat in chosen} != {norm.lower() for norm in norms}:
            raise InputError(
                f"--norm={norms[-1]} needs an --epsilon, such as 0.5 for l2 or 12 for l1."
            )
        _log.info(
            "Evaluating at %s, %s.",
            ", ".join(map(str, chosen)),
            "the run's threat" if known else "the default",
        )
        return chosen
    if not norms:
        norms = [known[0][0] if known else "linf"]
        _log.info(
            "Evaluating in the %s norm, %s.", norms[0], "the run's" if known else "the default"
        )
    if len(norms) not in (1, len(radii)):
        raise InputError(
            f"Give one --norm, or one for each --epsilon: not {len(norms)} for {len(radii)}."
        )
    return list(map(threats.parse, list(norms) * len(radii), radii))


def histories(model: Path) -> dict[str, list[dict[str, float]]]:
    """The training logs of each stage, if `model` belongs to a run."""
    folder = _run_of(model)
    if folder is None or not (folder / "history.json").exists():
        return {}
    stages: dict[str, list[dict[str, float]]] = files.read_json(folder / "history.json")["stages"]
    return stages


def instance_source(folder: str) -> Surrogate:
    """Black-box examples from the instance-wise attack on a RoCL run's encoder and projector."""
    if not (path := Path(folder) / "embedder.keras").exists():
        raise InputError(
            f"{folder} has no embedder.keras, so it is not a run of contrastive pretraining."
        )
    return Surrogate.instance_wise(stored.load(path).model, f"{folder} (instance-wise)")


def _unseen(pool: data.Pool, folder: Path) -> data.Pool:
    """`pool` without the run's training images, as a copy of its data or a part of it has them."""
    seen = np.isin(pool.fingerprints(), shards.seen_by(folder))
    if seen.mean() <= splits.TWINS_BY_CHANCE:
        return pool
    if seen.all():
        raise InputError(f"{folder} trained on every image of {pool.name}. Give other --data.")
    _log.warning("Leaving out the %d images of %s that the run trained on.", seen.sum(), pool.name)
    return pool.select(np.flatnonzero(~seen))


def _run_of(model: Path) -> Path | None:
    """The run folder that `model` is, or whose model.keras or SavedModel it is."""
    for folder in (model, *model.resolve().parents[:2]):
        inside = model == folder or model.resolve().relative_to(folder).parts[0] in (
            "model.keras",
            "saved_model",
        )
        if inside and run_folder.record(folder).get("command") == "train":
            return folder
    return None


def _images_digest(opened: data.Splits) -> str:
    return data.Pool(opened.train.images).digest()
