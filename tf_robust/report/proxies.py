"""The reports on generated images, and on a ranking of proxies."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tf_robust.data import Pool
from tf_robust.ground import files
from tf_robust.proxies import Ranking
from tf_robust.proxies.neighbours import Neighbours
from tf_robust.report.blocks import Card, Section, Strip, Table, write_page
from tf_robust.report.charts import chart, radius_chart
from tf_robust.report.curves import History, training_curves

_SHOWN = 12
_WORRYING_COPIES = 0.05


def write_samples_report(
    samples: Pool, train: Pool, folder: Path, histories: Mapping[str, History]
) -> dict[str, Any]:
    """Writes results.json and report.html, and returns the content of the first."""
    found = Neighbours.of(samples, train)
    copied, warnings = found.copied_share, []
    if copied > _WORRYING_COPIES:
        warnings.append(
            f"{copied:.0%} of the samples copy a training image. They add nothing to training, and "
            "disclose those images. Train the generator for less long, or with more augmentation."
        )

    def gallery(chosen: np.ndarray) -> list[Strip]:
        strips = []
        for row, image in zip(chosen, found.samples.floats(chosen), strict=True):
            neighbour = train.floats(found.rows[[row]])[0], f"real, {found.distances[row]:.3f} away"
            strips.append(Strip([(image, _class_name(found.samples, row)), neighbour]))
        return strips

    def draw(axes: Axes) -> None:
        edges = np.linspace(0, max(found.distances.max(), found.usual.max(), 1e-3), 31).tolist()
        for name, values in {"samples": found.distances, "training images": found.usual}.items():
            weights = np.full(len(values), 1 / len(values))
            axes.hist(values, edges, weights=weights, alpha=0.6, label=name)

    count = len(found.samples)
    sections = [
        Section(
            "Samples",
            "Drawn at random, each beside its nearest training image.",
            strips=gallery(np.random.default_rng(0).permutation(count)[: 2 * _SHOWN]),
        ),
        Section(
            "The nearest to a training image",
            "If the generator has memorised, it shows here.",
            strips=gallery(np.argsort(found.distances)[:_SHOWN]),
        ),
        Section(
            "Distances",
            "New images lie about as far from the training images as those do from each other. A "
            "copy is within a third of that median. Shifted or mirrored copies escape this.",
            charts=[chart("To the nearest training image", "root mean square difference", draw)],
        ),
        *training_curves(histories),
    ]
    cards = [
        Card("Samples", f"{len(samples):,}", "×".join(map(str, samples.image_shape))),
        Card("Copies of a training image", f"{copied:.1%}", f"of {count:,} samples compared"),
    ]
    subtitle = f"{samples.name}, beside {len(train):,} training images of {train.name}"
    write_page(folder / "report.html", "Generated images", subtitle, sections, cards, warnings)
    summary = {"examples": len(samples), "classes": samples.classes, "copied_share": copied}
    files.write_json(folder / "results.json", content := {**summary, "warnings": warnings})
    return content


def write_ranking(ranking: Ranking, folder: files.PathLike) -> None:
    """Writes `results.json` and `report.html`."""

    def draw(axes: Axes) -> None:
        for proxy in ranking.proxies:
            found = proxy.discrimination
            axes.plot(found.radii, found.accuracies, "o-", ms=3, label=proxy.name)
        axes.axhline(0.5, color="grey", linestyle=":")

    headings, *rows = ranking.cells()
    text = (
        "Best first. Lower is better in ARC, CWD and copies. CWD is the conditional Wasserstein "
        f"distance between samples of {ranking.paired:,} images. Such samples lie far apart even "
        "when both are real, and blurred images lie nearer than real ones, so ARC decides."
    )
    if ranking.robustness:
        text += (
            " Robustness is the model's mean distance to an error that a short search found, "
            f"capped at {ranking.robustness.cap:.3g}. Theorem 1 keeps its gap within the bound."
        )
    title = f"Discriminators under {ranking.threat.symbol} PGD-20"
    sections = [
        Section("Ranking", text, [Table(headings, rows)]),
        Section(
            "Telling generated from real",
            "Held-out accuracy of a discriminator for each radius. ARC is the area above 50%.",
            charts=[radius_chart(title, ranking.threat, draw)],
        ),
    ]
    subtitle = f"Against {ranking.data}, for {ranking.threat}"
    write_page(Path(folder) / "report.html", "Proxy ranking", subtitle, sections)
    files.write_json(Path(folder) / "results.json", ranking.to_dict())


def _class_name(pool: Pool, row: int) -> str:
    if pool.labels is None:
        return "sample"
    return pool.classes[pool.labels[row]] if pool.classes else f"class {pool.labels[row]}"
