"""What a job prints: messages and progress on stderr, and results on stdout."""

import collections
import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from rich import progress as bars
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from tf_robust.ground.errors import spelled

Tell = Callable[[str, float], None]
"""Takes what is being done, and the share of the work that is finished."""

_SECONDS_BETWEEN_LINES = 15
_SECONDS_OF_PACE = 120
"""Estimates use the recent pace, which spans validations but follows a change of phase."""

_log = logging.getLogger("tf_robust")
_messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        say(
            ("Warning: " if warning else "") + spelled(record.getMessage()),
            "yellow" if warning else None,
        )


@contextlib.contextmanager
def showing_messages(verbose: bool = True) -> Iterator[None]:
    """Prints the library's messages and progress, or without `verbose` only its warnings."""
    before = _log.handlers, _log.propagate, _log.level
    _log.handlers, _log.propagate = [_Handler()], False
    _log.setLevel(logging.INFO if verbose else logging.WARNING)
    try:
        yield
    finally:
        _log.handlers, _log.propagate = before[:2]
        _log.setLevel(before[2])


def say(message: str, style: str | None = None) -> None:
    _messages.print(message, style=style)


def show_cells(cells: Sequence[Sequence[str]]) -> None:
    """Prints headings and rows as a table."""
    table = Table(*(Column(Text(cell), overflow="fold") for cell in cells[0]), box=None)
    for row in cells[1:]:
        table.add_row(*map(Text, row))
    show(table)


def show(result: RenderableType, *, wrap: bool = True) -> None:
    width = None if sys.stdout.isatty() else 200
    Console(markup=False, highlight=False, emoji=False, width=width).print(
        result, soft_wrap=not wrap
    )


@contextlib.contextmanager
def progress(title: str) -> Iterator[Tell]:
    """A bar with the time remaining or, in a log file, a line now and then."""
    if not _log.isEnabledFor(logging.INFO):
        yield lambda doing, share: None
        return
    if not _messages.is_terminal:
        yield _Lines(title)
        return
    columns = (
        bars.TextColumn(title, markup=False),
        bars.BarColumn(20),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("left  {task.description}", markup=False),
    )
    with bars.Progress(
        *columns,
        console=_messages,
        transient=True,
        refresh_per_second=4,
        speed_estimate_period=_SECONDS_OF_PACE,
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda doing, share: bar.update(task, description=doing, completed=share)


class _Lines:
    def __init__(self, title: str) -> None:
        self._title = title
        self._marks = collections.deque[tuple[float, float]](
            maxlen=_SECONDS_OF_PACE // _SECONDS_BETWEEN_LINES
        )

    def __call__(self, doing: str, share: float) -> None:
        now = time.monotonic()
        if not self._marks:
            self._marks.append((now, share))
        (then, before), (last, _) = self._marks[0], self._marks[-1]
        if now - last > _SECONDS_BETWEEN_LINES and share > before:
            left = datetime.timedelta(seconds=round((now - then) * (1 - share) / (share - before)))
            say(f"{self._title} {share:.0%}, {left} left: {doing}")
            self._marks.append((now, share))
