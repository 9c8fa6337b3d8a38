"""The report on a classifier."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from tf_robust.data.listing import readable
from tf_robust.evaluation.corrupted import REGENERATED
from tf_robust.evaluation.paired import interval
from tf_robust.evaluation.results import UNKNOWN, Results, ThreatResult
from tf_robust.evaluation.verdict import BEFORE_TRAINING, written
from tf_robust.ground import files
from tf_robust.report import guarantees
from tf_robust.report.blocks import Section, Share, Strip, Table, write_page
from tf_robust.report.charts import radius_chart
from tf_robust.report.curves import History, training_curves
from tf_robust.report.opening import cards_of, opening_of
from tf_robust.report.summary import as_markdown
from tf_robust.threats import Ball, Threat


def _adversarial_file(threat: Threat) -> str:
    return f"adversarial_{threat.slug}.npz"


def write_report(
    results: Results,
    folder: files.PathLike,
    *,
    before: Results | None = None,
    on_proxy: Results | None = None,
    histories: Mapping[str, History] | None = None,
    extra: Sequence[Section] = (),
) -> None:
    """Writes results.json, report.html, summary.md, examples.npz and any examples kept.

    Args:
        before: The same evaluation of the model as it was, to set beside this one.
        on_proxy: The same evaluation on generated images that were held out.
        histories: The training logs of each stage.
    """
    folder = Path(folder)
    if before:
        results = dataclasses.replace(results, baselines={BEFORE_TRAINING: before})
    arrays = {"examples.npz": results.per_image()}
    for result in results.threats:
        if result.adversarial is not None:
            content = {
                "image": result.adversarial,
                "label": results.labels,
                "broken": ~result.robust,
                "holds_in_8_bits": np.asarray(result.holds_in_8_bits),
            }
            arrays[_adversarial_file(result.threat)] = content
    for name, content in arrays.items():
        with files.atomic(folder / name) as draft:
            np.savez(draft, allow_pickle=False, **content)
    sections = [
        _summary(results),
        *guarantees.certified_accuracy(results),
        *_differences(results),
        *([_on_proxy(on_proxy)] if on_proxy else []),
        *_under_attack(results),
        _by_class(results),
        *(_gallery(results, result) for result in results.threats if result.gallery),
        *guarantees.universal_patches(results, folder),
        *(_corruptions(source, table) for source, table in results.corruptions.items()),
        *extra,
        *training_curves(histories or {}),
    ]
    subtitle = f"{results.model}, on {len(results.labels):,} images of {results.data}"
    write_page(
        folder / "report.html",
        "Robustness report",
        subtitle,
        sections,
        cards_of(results),
        results.warnings,
        opening_of(results),
    )
    files.write_text(folder / "summary.md", as_markdown(results))
    further = {"proxy_test": on_proxy.to_dict()} if on_proxy else {}
    files.write_json(folder / "results.json", results.to_dict() | further)


def _on_proxy(results: Results) -> Section:
    return Section("On held-out generated images", tables=_summary(results).tables)


def _cell(accuracy: float | None) -> str | Share:
    return UNKNOWN if accuracy is None else Share(accuracy)


def _summary(results: Results) -> Section:
    (headings, *cells), columns = results.cells(), results.columns().values()
    rows: list[list[str | Share]] = [
        [*row[:2], *map(_cell, figures), *row[-2:]]
        for row, *figures in zip(cells, *columns, strict=True)
    ]
    text = (
        "An image is robust if it is classified correctly and no attack found a way to change "
        "that. A stronger attack can only lower the figure. Intervals cover the choice of images."
    )
    if results.certificate:
        text = "These figures are the smoothed classifier's. Intervals cover the choice of images."
    return Section("Summary", " ".join([text, *results.notes]), [Table(headings, rows)])


def _differences(results: Results) -> Iterator[Section]:
    rows = [
        [
            *(found.baseline, found.test, f"{100 * (found.after - found.before):+.1f}"),
            " to ".join(f"{100 * bound:+.1f}" for bound in found.interval),
            *(f"{found.p_value:.2g}", "real" if found.is_real else "could be chance"),
        ]
        for found in results.differences()
    ]
    if rows:
        text = (
            "Both models met the same images, so McNemar's test compares those that only one of "
            "them gets right. It covers the choice of images, and not that of a training seed."
        )
        headings = ["Against", "Test", "Points gained", "95% interval", "p", "The difference"]
        yield Section("Is the difference real?", text, [Table(headings, rows)])


def _sides(results: Results) -> dict[str, Results]:
    """The results of each model by its heading, which is empty if there is only one."""
    names = list(results.columns()) if results.baselines else [""]
    return dict(zip(names, [*results.baselines.values(), results], strict=True))


def _under_attack(results: Results) -> Iterator[Section]:
    charts = []
    for norm in results.distances:
        curves = {
            name: (side.distances[norm], threats)
            for name, side in _sides(results).items()
            if (threats := [result for result in side.threats if result.threat.norm == norm])
            and norm in side.distances
            and all(result.known for result in threats)
        }
        first = next(result.threat for result in results.threats if result.threat.norm == norm)
        if curves and isinstance(first, Ball):
            draw = functools.partial(_draw_curves, curves)
            charts.append(radius_chart(f"Accuracy under {first.symbol} attack", first, draw))
    if charts:
        text = (
            "The line comes from a short search for each image's nearest adversarial example, so "
            "the true accuracy lies on or below it. Only the points had the whole suite."
        )
        yield Section("Accuracy against ε", text, charts=charts)

    tables, count = [], len(results.labels)
    for result in results.threats:
        left = int(results.correct.sum())
        rows = [["Wrong without an attack", f"{count - left:,}", Share(left / count)]]
        for name, removed in result.removed.items():
            left -= removed
            rows.append([name, f"{removed:,}", Share(left / count)])
        last = "Accuracy left" if result.known else "Not broken"
        tables.append(Table([str(result.threat), "Images removed", last], rows))  # type: ignore[arg-type]
    if tables:
        text = "An image counts for the first attack that broke it. The largest counts come first."
        yield Section("What each attack removed", text, tables)


def _draw_curves(curves: dict[str, tuple[np.ndarray, list[ThreatResult]]], axes: Axes) -> None:
    for name, (distances, threats) in curves.items():
        points = [result.threat.epsilon for result in threats]
        radii = np.linspace(0, 2 * max(points), 401)
        standing = (distances[:, None] > radii * (1 + 1e-4)).mean(0)
        (line,) = axes.plot(
            radii, standing, label=name or f"upper bound, {len(distances):,} images"
        )
        bounds = np.array([interval(result.robust) for result in threats]).T
        values = np.array([result.at_most for result in threats])
        style = {"color": line.get_color()} if name else {"label": threats[0].attack}
        axes.errorbar(points, values, np.abs(bounds - values), fmt="o", capsize=3, **style)
        axes.set(xlim=(0, radii[-1]), ylim=(0, 1.02))


def _by_class(results: Results) -> Section:
    # Other models may number the classes otherwise, but their images are in the same order.
    sides = {f", {name}" * bool(name): side for name, side in _sides(results).items()}
    columns = [(f"Clean{whose}", results.by_class(side.correct)) for whose, side in sides.items()]
    for threats in zip(*(side.threats for side in sides.values()), strict=True):
        for whose, result in zip(sides, threats, strict=True):
            if result.known:
                columns.append((f"{result.threat}{whose}", results.by_class(result.robust)))
    counts = np.bincount(results.labels, minlength=len(results.classes))
    rows: list[list[str | Share]] = [
        [name, f"{counts[index]:,}", *(Share(column[index] or 0.0) for _, column in columns)]
        for index, name in enumerate(results.classes)
        if counts[index]
    ]
    headings = ["Class", "Images", *(heading for heading, _ in columns)]
    return Section("By class", tables=[Table(headings, rows)])


def _gallery(results: Results, result: ThreatResult) -> Section:
    strips = []
    for example in result.gallery:
        change = example.adversarial - example.image
        caption = results.classes[results.labels[example.row]]
        if results.paths is not None:
            caption += f": {readable(Path(results.paths[example.row]).name)}"
        pictures = [
            (example.image, caption),
            (example.adversarial, f"taken for {results.name_of(example.prediction)}"),
        ]
        if isinstance(result.threat, Ball):
            magnified = 0.5 + change / (2 * np.abs(change).max() + 1e-12)
            pictures.insert(1, (magnified, f"distance {written(example.distance, result.threat)}"))
        strips.append(Strip(pictures))
    middle = " the change magnified," * isinstance(result.threat, Ball)
    text = f"The first images that were broken: each as it is,{middle} and the result."
    return Section(f"Adversarial examples at {result.threat}", text, strips=strips)


def _corruptions(source: str, table: dict[str, list[float]]) -> Section:
    rows: list[list[str | Share]] = [
        [
            kind.replace("_", " "),
            *(Share(value, heat=True) for value in (*values, float(np.mean(values)))),
        ]
        for kind, values in table.items()
    ]
    text = f"Accuracy on the files of {source}."
    if source == REGENERATED:
        text = (
            "Accuracy on these test images, corrupted here with ImageNet-C's settings, which are "
            "harsh on small images. They cannot be compared with published benchmarks."
        )
    headings = ["Corruption", *(f"Severity {level}" for level in range(1, 6)), "Mean"]
    return Section(f"Corruptions ({source})", text, [Table(headings, rows)])
