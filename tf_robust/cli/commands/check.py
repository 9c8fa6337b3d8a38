"""`tf-robust check`: what a dataset holds, and what is wrong with it."""

from typing import Any

from rich.table import Table
from rich.text import Text

from tf_robust.data.audit import Audit
from tf_robust.data.opening import DataSettings
from tf_robust.ground.errors import InputError
from tf_robust.report import terminal


def run(flags: dict[str, Any]) -> None:
    data = flags["data"][0] if len(flags["data"]) == 1 else flags["data"]
    settings = DataSettings(data, test_data=flags.get("test_data"), columns=flags.get("columns"))
    audit = Audit.of(settings)
    if audit.counts:
        table = Table("Class", box=None, show_footer=True)
        for split, counts in audit.counts.items():
            table.add_column(split, f"{sum(counts.values()):,}", justify="right")
        for label in audit.counts["train"]:
            table.add_row(Text(label), *(f"{part[label]:,}" for part in audit.counts.values()))
        terminal.show(table)
        print(*audit.notes, sep="\n")
    for title, lines in audit.findings.items():
        if lines or audit.counts:
            print(f"{title}: {len(lines)}", *(f"  {line}" for line in lines), sep="\n")
    if audit.faults:
        raise InputError("\n".join(audit.faults))
