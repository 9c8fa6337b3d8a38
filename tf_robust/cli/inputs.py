"""Opens the data and the model that an experiment names, and matches them to each other."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import gin

from tf_robust import data, models
from tf_robust.cli.experiment import Experiment
from tf_robust.data import Pool, Splits, mixing
from tf_robust.data.opening import class_count, open_splits
from tf_robust.ground.errors import InputError
from tf_robust.network import Network, pixels_of, stored
from tf_robust.network.opened import keras_file
from tf_robust.network.stored import Stored


@dataclasses.dataclass(frozen=True)
class Inputs:
    """All pools have the model's image shape, and its numbering of the classes.

    Attributes:
        pretrained: The network does not start from random weights.
        proxy_test: Images held out from the first proxy, to be attacked as the test images are.
        original: The file of the classifier as the user brought it, if they did.
        pixels: What that model expects.
    """

    network: Stored
    splits: Splits
    proxies: list[Pool]
    proxy_test: Pool | None
    shifts: dict[str, Pool]
    pretrained: bool
    original: Path | None
    pixels: str


def open_inputs(experiment: Experiment) -> Inputs:
    path = None if is_builder(experiment.model) else _model_file(experiment.model)
    loaded = stored.load(path) if path else None
    splits = open_splits(experiment, loaded.image_shape if loaded else None)
    shape, labelled = splits.train.image_shape, splits.train.labels is not None
    # Without labels only an encoder is trained, and its head is a placeholder.
    count = class_count(splits.train) if labelled else 2
    classes: Sequence[str] | None = splits.train.classes

    pixels = experiment.pixels or "0-1"
    if loaded and not (experiment.pixels or loaded.pixels):
        pixels = pixels_of(loaded.model, shape)
    if loaded is None:
        if pixels != "0-1" or experiment.new_head:
            raise InputError(
                "--pixels and --new_head are for a model of your own, not a zoo network."
            )
        model = gin.get_configurable(experiment.model)(shape, count)
    elif loaded.encoder or experiment.new_head:
        complete = models.with_head if loaded.encoder else models.with_new_head
        model = complete(models.with_pixels(loaded.model, pixels, shape), count)
        path = None
    else:
        model = models.with_pixels(loaded.model, pixels, shape)
        count, classes = Network(model, shape).outputs, loaded.classes
    if experiment.bayesian:
        model = models.bayesian(model, len(splits.train))
    if labelled:
        try:
            splits = splits.map(lambda pool: pool.aligned(count, classes))
        except InputError as error:
            raise InputError(f"{error} To train it for new classes, add --new_head.") from error
        classes = splits.train.classes
    proxies = [_open_proxy(source, experiment, splits) for source in experiment.proxy]
    proxy_test = None
    if proxies and experiment.proxy_test_examples:
        count = min(experiment.proxy_test_examples, len(proxies[0]) // 5)
        proxies[0], proxy_test = data.splits.hold_out(proxies[0], count)
    return Inputs(
        Stored(model, shape, classes),
        splits,
        proxies,
        proxy_test and proxy_test.shuffled(),
        {
            name: pool.aligned(count, classes)
            for name, pool in open_shifts(experiment.shifts, shape).items()
        },
        pretrained=loaded is not None or experiment.model.startswith("pretrained_"),
        original=path if labelled else None,
        pixels=pixels,
    )


def open_shifts(sources: Sequence[str], shape: Sequence[int] | None) -> dict[str, Pool]:
    """Each source's test images, named after its file."""
    pools = {name: data.load(s, shape).for_testing() for name, s in short_names(sources).items()}
    for pool in pools.values():
        pool.require_labels()
    return pools


def short_names(sources: Sequence[str], *, suffix: bool = False) -> dict[str, str]:
    """`sources` by the names of their files, or by their whole paths if those clash."""
    names = [Path(source).resolve().name for source in sources]
    names = names if suffix else [name.partition(".")[0] for name in names]
    return dict(zip(names if len(set(names)) == len(names) else sources, sources, strict=True))


def _open_proxy(source: str, experiment: Experiment, splits: Splits) -> Pool:
    pool = data.load(source).train
    if experiment.only_classes:
        pool = dataclasses.replace(pool.only(experiment.only_classes), classes=splits.train.classes)
    pool = mixing.as_proxy(pool, splits.train)
    mixing.refuse_leaks(pool, splits)
    return pool


def is_builder(name: str) -> bool:
    if name in models.ZOO:
        return True
    try:
        return name.isidentifier() and not Path(name).exists() and bool(gin.get_configurable(name))
    except ValueError:
        return False


def _model_file(name: str) -> Path:
    path = Path(name)
    if not path.exists() and name.isidentifier():
        raise InputError(
            f"The model {name!r} is no file, and not in the zoo: {', '.join(models.ZOO)}."
        )
    if (path / "encoder.keras").exists() and not (path / "model.keras").exists():
        return path / "encoder.keras"
    return keras_file(path)
