"""The report on a classifier."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from tf_robust.data.listing import readable
from tf_robust.evaluation.corrupted import REGENERATED
from tf_robust.evaluation.results import UNKNOWN, Results, ThreatResult, interval, slug
from tf_robust.ground import files
from tf_robust.report.blocks import Card, Section, Share, Strip, Table, write_page
from tf_robust.report.charts import radius_chart
from tf_robust.report.curves import History, training_curves
from tf_robust.threats import Threat


def file_names(threats: Sequence[Threat], keep_adversarial: bool) -> list[str]:
    """The files that `write_report` writes for an evaluation with these settings."""
    kept = [_adversarial_file(threat) for threat in threats if keep_adversarial]
    return ["results.json", "report.html", "examples.npz", *dict.fromkeys(kept)]


def _adversarial_file(threat: Threat) -> str:
    return f"adversarial_{slug(threat)}.npz"


def write_report(
    results: Results,
    folder: files.PathLike,
    *,
    before: Results | None = None,
    on_proxy: Results | None = None,
    histories: Mapping[str, History] | None = None,
    extra: Sequence[Section] = (),
) -> None:
    """Writes `results.json`, `report.html`, `examples.npz` and any adversarial examples kept.

    Args:
        before: The same evaluation of the model as it was, to set beside this one.
        on_proxy: The same evaluation on generated images that were held out.
        histories: The training logs of each stage.
    """
    folder = Path(folder)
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
        _summary(results, before),
        *([_on_proxy(on_proxy)] if on_proxy else []),
        *_under_attack(results),
        _by_class(results, before),
        *(_gallery(results, result) for result in results.threats if result.gallery),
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
        _cards(results),
        results.warnings,
    )
    others = {"before": before, "proxy_test": on_proxy}
    further = {name: other.to_dict() for name, other in others.items() if other}
    files.write_json(folder / "results.json", results.to_dict() | further)


def _on_proxy(results: Results) -> Section:
    return Section("On held-out generated images", tables=_summary(results, None).tables)


def _cards(results: Results) -> list[Card]:
    def card(label: str, hits: np.ndarray, how: str) -> Card:
        low, high = interval(hits)
        return Card(
            label, f"{hits.mean():.1%}", f"{low:.1%} to {high:.1%} · {len(hits):,} images{how}"
        )

    robust = [
        card(f"Robust at {t.threat}", t.robust, f" · {t.attack}")
        if t.known
        else Card(f"Robust at {t.threat}", UNKNOWN, f"at most {t.at_most:.1%} · {t.attack}")
        for t in results.threats
    ]
    return [card("Clean accuracy", results.correct, ""), *robust]


def _cell(accuracy: float | None) -> str | Share:
    return UNKNOWN if accuracy is None else Share(accuracy)


def _summary(results: Results, before: Results | None) -> Section:
    rows: list[list[str | Share]] = [
        [
            name,
            how,
            _cell(accuracy),
            "{:.1%} to {:.1%}".format(*bounds) if bounds else "",
            f"{count:,}" if count else "",
        ]
        for name, how, accuracy, bounds, count in results.summary()
    ]
    headings = ["Test", "Method", "Accuracy", "95% interval", "Images"]
    if before:
        headings[2:3] = ["Before training", "After training"]
        for row, earlier in zip(rows, before.summary(), strict=True):
            row.insert(2, _cell(earlier.accuracy))
    text = (
        "An image is robust if it is classified correctly and no attack found a way to change "
        "that. A stronger attack can only lower the figure. Intervals cover the choice of images."
    )
    return Section("Summary", " ".join([text, *results.notes]), [Table(headings, rows)])


def _under_attack(results: Results) -> Iterator[Section]:
    charts = []
    for norm, distances in results.distances.items():
        threats = [result for result in results.threats if result.threat.norm == norm]
        if not all(result.known for result in threats):
            continue
        draw = functools.partial(_draw_curve, distances, threats)
        first = threats[0].threat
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


def _draw_curve(distances: np.ndarray, threats: list[ThreatResult], axes: Axes) -> None:
    radii = np.linspace(0, 2 * max(result.threat.epsilon for result in threats), 401)
    standing = (distances[:, None] > radii * (1 + 1e-4)).mean(0)
    axes.plot(radii, standing, label=f"upper bound, {len(distances):,} images")
    bounds = np.array([interval(result.robust) for result in threats]).T
    values = np.array([result.at_most for result in threats])
    points = [result.threat.epsilon for result in threats]
    axes.errorbar(
        points, values, np.abs(bounds - values), fmt="o", capsize=3, label=threats[0].attack
    )
    axes.set(xlim=(0, radii[-1]), ylim=(0, 1.02))


def _by_class(results: Results, before: Results | None) -> Section:
    sides = {", before": before, ", after": results} if before else {"": results}
    columns = [(f"Clean{when}", side.by_class(side.correct)) for when, side in sides.items()]
    for threats in zip(*(side.threats for side in sides.values()), strict=True):
        for when, result in zip(sides, threats, strict=True):
            if result.known:
                columns.append((f"{result.threat}{when}", results.by_class(result.robust)))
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
        answer = results.classes[example.prediction] if example.prediction >= 0 else "NaN"
        caption = results.classes[results.labels[example.row]]
        if results.paths is not None:
            caption += f": {readable(Path(results.paths[example.row]).name)}"
        pictures = [
            (example.image, caption),
            (0.5 + change / (2 * np.abs(change).max() + 1e-12), f"distance {example.distance:.3g}"),
            (example.adversarial, f"taken for {answer}"),
        ]
        strips.append(Strip(pictures))
    text = "The first images that were broken: each as it is, the change magnified, and the result."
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
