"""The error for mistakes that a user can put right, and how messages name an argument.

Messages are written with flags, as in "add --new_head". Outside a command they are shown with the
keywords of the same names, as in "add new_head=True".
"""

import contextlib
import contextvars
import re
from collections.abc import Iterator, Mapping

_FLAG = re.compile(r"(?<![^\s(])--([a-z][a-z_]+)(?:=('[^']*'|\S*[^\s.,;:)]))?")
_SWITCHES = ("new_head", "balance_classes", "corruptions")

_keywords: contextvars.ContextVar[Mapping[str, str] | None] = contextvars.ContextVar("keywords")


class InputError(ValueError):
    """Bad data, settings or files. The message names the cause and, where it can, the remedy.

    Commands print it without a traceback and exit with status 2.
    """

    def __init__(self, message: str) -> None:
        super().__init__(spelled(message))


def spelled(message: str) -> str:
    """Returns `message` with each argument written as the caller writes it."""
    if (keywords := _keywords.get({})) is None:
        return message

    def as_keyword(flag: re.Match[str]) -> str:
        name, value = keywords.get(flag[1], flag[1]), flag[2]
        if value is None:
            return f"{name}=True" if name in _SWITCHES else f"`{name}`"
        is_literal = value.isdecimal() or value.startswith("'")
        return f"{name}={value if is_literal else repr(value)}"

    return _FLAG.sub(as_keyword, message)


@contextlib.contextmanager
def naming_arguments(keywords: Mapping[str, str] | None) -> Iterator[None]:
    """Sets how messages name arguments: None for flags, or else the keywords unlike their flags.

    The outermost caller is the one that the user typed, so its choice holds.
    """
    token = _keywords.set(_keywords.get(keywords))
    try:
        yield
    finally:
        _keywords.reset(token)
