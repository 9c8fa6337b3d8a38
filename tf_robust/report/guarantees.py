"""The report's sections on a certificate, and on a universal patch."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from PIL import Image

from tf_robust.evaluation import universal
from tf_robust.evaluation.results import Results
from tf_robust.ground import files
from tf_robust.report.blocks import Section, Strip
from tf_robust.report.charts import chart


def certified_accuracy(results: Results) -> Iterator[Section]:
    if (certificate := results.certificate) is None:
        return
    marked = [0.0, *certificate.looks.radii]

    def draw(axes: Axes) -> None:
        radii = np.linspace(0, marked[-1], 401)
        proved = [certificate.certified(radius).mean() for radius in radii]
        if certificate.broken_at is not None:
            left = [np.mean(certificate.unbroken(radius)) for radius in radii]  # type: ignore[arg-type]
            axes.plot(radii, left, color="C1", label="attacked: an upper bound")
            axes.fill_between(radii, proved, left, color="#e8ebef")
        axes.plot(radii, proved, color="C0", label="certified: a lower bound")
        axes.plot(marked, [certificate.certified(r).mean() for r in marked], "o", color="C0")
        axes.set(xlim=(0, marked[-1] * 1.02), ylim=(0, 1.02))

    text = (
        f"{certificate.statement} Its true accuracy under attack lies on or above the certified "
        "line, and on or below the attacked one. Both are tightest at the marked radii, for which "
        "noise was drawn and attacks were run."
    )
    drawn = chart("Accuracy of the smoothed classifier", "ℓ2 radius", draw)
    yield Section("Certified accuracy", text, charts=[drawn])


def universal_patches(results: Results, folder: Path) -> Iterator[Section]:
    """Saves each universal patch as a PNG, and describes it."""
    for result in results.threats:
        if (sticker := result.universal) is None:
            continue
        name, colours = f"universal_{result.threat.slug}.png", sticker.pixels[..., :-1]
        opacity = sticker.pixels[..., -1:]
        shown = colours[..., :3] if colours.shape[2] >= 3 else colours[..., :1]
        with files.atomic(folder / name) as draft:
            Image.fromarray(np.concatenate([shown, opacity], 2)).save(draft, "PNG")
        text = (
            f"This one sticker was fitted on {sticker.fitted_on}. It was then put on "
            f"{len(sticker.withstood):,} other images, each time at a random place, turned by up "
            f"to {universal.DEGREES:g}° and at {universal.SMALLEST:.0%} to 100% of its width. The "
            f"model still got {sticker.withstood.mean():.1%} of them right."
        )
        picture = Strip([(np.where(opacity > 0, shown, 255).astype(np.uint8), name)])
        yield Section(f"Universal {result.threat}", text, strips=[picture])
