"""Line and point charts, as SVG."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tf_robust.report.blocks import Chart, data_address
from tf_robust.threats import Ball

_COLOURS = "#2563a8 #d9730d #2f8f5b #a23b72 #6b7280 #17becf #8c564b #bcbd22 #000000 #e377c2"
_STYLE = {
    "axes.prop_cycle": f"cycler(color={_COLOURS.split()})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.grid": True,
    "grid.color": "#e8ebef",
    "font.size": 9,
    "legend.frameon": False,
    # The browser sets the text, so every script shows, and a $ in a name stays a $.
    "svg.fonttype": "none",
    "text.parse_math": False,
}


def chart(
    title: str, across: str, draw: Callable[[Axes], object], *, percent: bool = True
) -> Chart:
    """What `draw` puts on a pair of axes, with a legend if it labels anything."""
    with _styled():
        figure = Figure((4.9, 3.1), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.set_xlabel(across)
        if percent:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return Chart(data_address(buffer.getvalue(), "image/svg+xml"), f"{title}, against {across}")


def radius_chart(title: str, threat: Ball, draw: Callable[[Axes], object]) -> Chart:
    """A chart against ε, whose ticks are written as `threat` is."""

    def draw_with_ticks(axes: Axes) -> None:
        draw(axes)
        if threat.in_levels:
            most = axes.get_xlim()[1] * 255
            levels = MaxNLocator(5, integer=True, steps=[1, 2, 4, 8]).tick_values(0, most)
            shown = [level for level in levels if 0 <= level <= most + 1e-6]
            axes.set_xticks([level / 255 for level in shown], [f"{n:g}/255" for n in shown])

    return chart(title, "radius ε", draw_with_ticks)


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield
