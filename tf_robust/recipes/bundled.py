"""The gin files that come with the package."""

import difflib
from importlib import resources
from pathlib import Path

from tf_robust.ground.errors import InputError

FOLDER = Path(str(resources.files("tf_robust") / "configs"))


def summaries() -> dict[str, str]:
    """Each runnable file's name and first line. Those under `parts/` only serve others."""
    paths = [
        path
        for path in sorted(FOLDER.rglob("*.gin"))
        if "parts" not in path.relative_to(FOLDER).parts
    ]
    return {
        path.relative_to(FOLDER).with_suffix("").as_posix(): path.read_text("utf-8")
        .partition("\n")[0]
        .lstrip("# ")
        for path in sorted(paths, key=lambda path: path.parent)
    }


def find(name: str, beside: Path = Path()) -> Path:
    """A path as it stands, or relative to `beside`, or else a bundled name."""
    for path in (beside / name, Path(name), FOLDER / name, FOLDER / f"{name}.gin"):
        if path.is_file():
            return path
    close = difflib.get_close_matches(name, list(summaries()), 1)
    hint = f"Did you mean {close[0]}?" if close else "`tf-robust list` shows the bundled ones."
    raise InputError(f"There is no gin file {name!r}. {hint}")
