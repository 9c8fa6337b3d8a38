"""The report's section on a budget of clean accuracy."""

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from tf_robust.report.blocks import Section
from tf_robust.report.charts import chart
from tf_robust.trainers.budget import TradeOff


def trade_off(found: TradeOff, images: int) -> Section:
    """The blends that were tried on this many validation `images`, and the one that was kept."""

    def draw(axes: Axes) -> None:
        _, clean, robust = zip(*found.blends, strict=True)
        axes.plot(clean, robust, "o-", ms=4, label="blends of the two models")
        axes.plot(*found.chosen[1:], "*", ms=13, label="kept")
        axes.axvline(found.floor, color="grey", linestyle=":", label="the budget")
        for blend, name in ((found.blends[0], "original"), (found.blends[-1], "hardened")):
            axes.annotate(name, blend[1:], xytext=(0, 8), textcoords="offset points", ha="center")
        axes.margins(0.15)
        axes.locator_params(axis="x", nbins=5)
        axes.xaxis.set_major_formatter(PercentFormatter(1))

    text = f"{found} There are {images:,} of these images, and the test images chose nothing."
    drawn = chart("Validation accuracy under attack", "clean validation accuracy", draw)
    return Section("The trade-off", text, charts=[drawn])
