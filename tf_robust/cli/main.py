"""`tf-robust`: finds the command, reads its flags, and turns mistakes into messages."""

import contextlib
import difflib
import importlib
import os
import sys
import types
from collections.abc import Iterator, Sequence

from absl import app, flags

from tf_robust.cli.options import COMMANDS
from tf_robust.ground.errors import InputError, naming_arguments

_HELP = {"-h", "--help", "-help", "--helpfull", "--helpshort"}


def main() -> None:
    # Each command parses flags of its own, so absl's global ones get none of the arguments.
    app.run(lambda _: run(sys.argv[1:]), argv=sys.argv[:1])


def run(arguments: Sequence[str]) -> int:
    """Runs a command line, and returns its exit status."""
    try:
        with naming_arguments(None):
            _dispatch(list(arguments))
        sys.stdout.flush()
    except InputError as error:
        print(f"Error: {_innermost(error)}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes.", file=sys.stderr)
        return 130
    return 0


def _dispatch(arguments: list[str]) -> None:
    if not arguments or arguments[0] in {*_HELP, "help"}:
        print("Train, evaluate and serve robust image classifiers.\n")
        print(*(f"  tf-robust {name:<10}{c.summary}" for name, c in COMMANDS.items()), sep="\n")
        print("\n`tf-robust COMMAND --help` lists a command's flags.")
        return
    name = arguments[0]
    if name not in COMMANDS:
        raise InputError(f"There is no command {name!r}. The commands are {', '.join(COMMANDS)}.")
    if _HELP.intersection(arguments):
        print(COMMANDS[name].help(name))
        return
    options = parse(name, arguments[1:])
    from tf_robust.cli import console

    console.take_over_logging()
    with _silenced():
        command = importlib.import_module(f"tf_robust.cli.commands.{name}")
    command.run(options)


def parse(name: str, arguments: list[str]) -> types.SimpleNamespace:
    """The flags of the command `name`, and its `paths`."""
    command = COMMANDS[name]
    values = command.flags()
    try:
        paths = values([name, *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        close = difflib.get_close_matches(error.flagname, list(values), 1)
        hint = f"Did you mean --{close[0]}?" if close else f"See `tf-robust {name} --help`."
        raise InputError(f"`{name}` has no flag --{error.flagname}. {hint}") from None
    except flags.Error as error:
        raise InputError(str(error)) from None
    if paths and not command.files:
        raise InputError(f"{paths[0]!r} belongs to no flag. Write flags as --name=value.")
    for flag in command.required.split():
        if not values[flag].value:
            raise InputError(f"`{name}` needs --{flag}. {values[flag].help}")
    # A shell leaves the ~ in --flag=~/path as it is.
    expanded = {flag: _expand(value) for flag, value in values.flag_values_dict().items()}
    return types.SimpleNamespace(**expanded, paths=paths)


def _expand(value: object) -> object:
    if isinstance(value, list):
        return list(map(_expand, value))
    return os.path.expanduser(value) if isinstance(value, str) else value  # noqa: PTH111


def _innermost(error: InputError) -> str:
    """The message without the call sites that gin appends."""
    return str(error).partition("\n  In call to configurable")[0]


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Drops the notices that TensorFlow's libraries print as they load, whatever the log level.

    Set TF_CPP_MIN_LOG_LEVEL=0 to see them.
    """
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3":
        yield
        return
    original = os.dup(2)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
