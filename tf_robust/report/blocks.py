"""The parts that a report is made of, and the page that holds them.

All text is escaped, and every picture is embedded, so a page is one file that opens offline.
"""

import base64
import dataclasses
import io
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from tf_robust.data.storage import as_dtype
from tf_robust.ground import files

_LARGEST_PICTURE = 160


@dataclasses.dataclass(frozen=True)
class Share:
    """A table cell with a fraction, drawn as a bar or, in a `heat` map, as a shade."""

    value: float
    heat: bool = False


@dataclasses.dataclass(frozen=True)
class Card:
    label: str
    value: str
    detail: str


@dataclasses.dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str | Share]]


@dataclasses.dataclass(frozen=True)
class Chart:
    """A drawing, and what it shows for those who cannot see it."""

    address: str
    description: str


@dataclasses.dataclass(frozen=True)
class Strip:
    """Pictures that belong together, each with its caption."""

    pictures: Sequence[tuple[np.ndarray, str]]


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    tables: Sequence[Table] = ()
    charts: Sequence[Chart] = ()
    strips: Sequence[Strip] = ()


@dataclasses.dataclass(frozen=True)
class Opening:
    """The verdict at the top of a page. Each of its `checks` says whether it passed."""

    sentences: Sequence[str]
    strips: Sequence[Strip]
    advice: str
    command: str
    checks: Sequence[tuple[str, bool]]


def write_page(
    path: Path,
    title: str,
    subtitle: str,
    sections: Sequence[Section],
    cards: Sequence[Card] = (),
    warnings: Sequence[str] = (),
    opening: Opening | None = None,
) -> None:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["png"] = _png
    template = environment.from_string(
        (resources.files(__package__) / "page.html").read_text("utf-8")
    )
    page = template.render(
        title=title,
        subtitle=subtitle,
        sections=sections,
        cards=cards,
        warnings=warnings,
        opening=opening,
    )
    files.write_text(path, page)


def data_address(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _png(pixels: np.ndarray) -> str:
    pixels = as_dtype(pixels, np.uint8)
    image = Image.fromarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0])
    image.thumbnail((_LARGEST_PICTURE, _LARGEST_PICTURE), Image.Resampling.NEAREST)
    image.save(buffer := io.BytesIO(), "PNG")
    return data_address(buffer.getvalue(), "image/png")
