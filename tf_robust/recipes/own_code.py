"""The user's own modules, which a gin file imports. A run depends on them as on its config."""

import ast
import hashlib
import re
import sys
from pathlib import Path

FOLDER = "code"
"""Where a run folder keeps its copies, for its `config.gin` to import."""


def look_beside(folder: Path) -> None:
    """Lets the gin files in `folder` import modules from there, or from the working folder."""
    for place in (folder / FOLDER, folder, Path()):
        if place.is_dir() and str(place.resolve()) not in sys.path:
            sys.path.append(str(place.resolve()))


def digests(config: str) -> dict[str, str]:
    """Identifies each module that `config` imports, whatever its comments and layout."""
    return {
        f"code of {name}": hashlib.sha256(ast.unparse(ast.parse(text)).encode()).hexdigest()[:16]
        for name, text in sources(config).items()
    }


def sources(config: str) -> dict[str, bytes]:
    """The text of each imported module that is a single file, as opposed to a package."""
    names = re.findall(r"^import ([\w.]+)$", config, re.MULTILINE)
    paths = {name: Path(getattr(sys.modules[name], "__file__", None) or "") for name in names}
    return {
        name: path.read_bytes()
        for name, path in paths.items()
        if path.suffix == ".py" and path.stem != "__init__"
    }
