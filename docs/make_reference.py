"""Writes docs/reference.md from the docstrings of the public Python names."""

import inspect
import re
import textwrap
from pathlib import Path

import tf_robust
from tf_robust import augment, losses, models, optimizers, schedules, trainers

PAGE = Path(__file__).with_name("reference.md")
MODULES = (tf_robust, trainers, models, augment, optimizers, schedules, losses)


def signature(name, value):
    """The call without its annotations, and with only those defaults that read as literals."""
    parameters = []
    for parameter in inspect.signature(value).parameters.values():
        default = parameter.default
        if default is not parameter.empty and re.search(r"<|\w\(", repr(default)):
            default = ...
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    text = f"{name}{inspect.Signature(parameters)}".replace("=Ellipsis", "=...")
    return textwrap.fill(text, 96, subsequent_indent="    ")


def as_markdown(docstring):
    """Turns the `Args:` and `Attributes:` sections into lists."""
    text, *sections = re.split(r"^(Args|Attributes):\n", docstring, flags=re.MULTILINE)
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        items = re.sub(r"^    (\*{0,2}\w+):", r"- `\1`:", body, flags=re.MULTILINE)
        text += f"{title.replace('Args', 'Arguments')}:\n\n{items.replace(' ' * 8, '  ')}"
    return text.strip()


def page():
    parts = ["# Python reference", "`docs/make_reference.py` makes this page from the docstrings."]
    described = set()
    for module in MODULES:
        parts.append(f"## {module.__name__}\n\n{inspect.getdoc(module).splitlines()[0]}")
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            is_code = inspect.isclass(value) or inspect.isfunction(value)
            if is_code and value not in described:
                described.add(value)
                call = textwrap.indent(signature(name, value), "    ")
                parts += [f"### {name}", call, as_markdown(inspect.getdoc(value))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
