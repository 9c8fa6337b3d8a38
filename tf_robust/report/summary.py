"""summary.md: the verdict and the table in Markdown, for a CI job to post."""

import re

from tf_robust.evaluation import Results


def as_markdown(results: Results) -> str:
    verdict = results.verdict()
    status = f": {'passed' if results.passed else 'FAILED'}" if results.checks else ""
    headings, *rows = results.cells()
    table = [headings, ["---"] * len(headings), *([_text(cell) for cell in row] for row in rows)]
    blocks = [
        f"## Robustness of {_text(results.model)}{status}",
        "\n".join(f"- {_text(str(check))}" for check in results.checks),
        " ".join(map(_text, verdict.sentences)),
        "\n".join(f"| {' | '.join(row)} |" for row in [list(map(_text, table[0])), *table[1:]]),
        "\n".join(f"- Warning: {_text(warning)}" for warning in results.warnings),
        f"Next: {_text(verdict.advice)}",
        "".join(f"    {line}\n" for line in verdict.command.splitlines()).rstrip(),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _text(text: str) -> str:
    """`text` on one line, with nothing that Markdown would take for markup, a link or a mention."""
    special = r"[\\`*_\[\]<>|~#&$@!]|:(?=\S)|(?<=www)\."
    # A numeric entity is shown as its character, in tables too.
    return re.sub(special, lambda found: f"&#{ord(found[0])};", " ".join(text.split()))
