"""Writing files so that a crash or a full disk never leaves half of one."""

import contextlib
import csv
import io
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tf_robust.ground.errors import InputError

PathLike = str | os.PathLike[str]

FORMAT_VERSION = 1
"""Stamped on everything stored. Raise it only together with a migration."""


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a hidden sibling to write, a file or a folder, which then takes the name `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.stem}.{os.getpid()}.draft{path.suffix}")
    try:
        yield draft
        if draft.is_file():
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        remove(draft)


def target_of_draft(name: str) -> str | None:
    """The name that `atomic` would have given a draft called `name`, or None if it is no draft."""
    match = re.fullmatch(r"\.(.+)\.\d+\.draft(\.[^.]+)?", name)
    return match[1] + (match[2] or "") if match else None


def remove(path: Path) -> None:
    """Deletes a file or a folder, if it exists. A link is deleted, and never followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding=encoding)


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    """Returns CSV text. A cell that a spreadsheet would run as a formula gets an apostrophe."""
    lines = []
    for row in rows:
        # The csv module quotes the characters of its line ending, so that must have both.
        csv.writer(text := io.StringIO(), lineterminator="\r\n").writerow(
            f"'{cell}" if str(cell).startswith(tuple("=+-@\t\r")) else cell for cell in row
        )
        lines.append(text.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Writes `content` with the format version."""
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Reads what `write_json` wrote."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    check_version(content.pop("format_version", None), path)
    return content


def check_version(version: Any, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this tf_robust reads version "
            f"{FORMAT_VERSION}. If a later release wrote it, upgrade tf_robust."
        )


def cache_folder() -> Path:
    """Where decoded images are kept: `$TF_ROBUST_CACHE`, or else `~/.cache/tf_robust`."""
    return Path(os.environ.get("TF_ROBUST_CACHE") or Path.home() / ".cache" / "tf_robust")


def require_space(folder: Path, size: int, purpose: str) -> None:
    """Refuses a job whose `size` bytes will not fit on the disk that holds `folder`."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if size > free:
        raise InputError(
            f"{purpose} needs {size / 1e9:,.1f} GB in {folder}, where {free / 1e9:,.1f} GB is free."
        )
