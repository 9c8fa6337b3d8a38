"""`tf-robust check`: what a dataset holds, and what is wrong with it."""

from types import SimpleNamespace

from rich.table import Table
from rich.text import Text

from tf_robust.cli import console
from tf_robust.data.audit import Audit
from tf_robust.data.opening import DataSettings
from tf_robust.ground.errors import InputError


def run(options: SimpleNamespace) -> None:
    data = options.data[0] if len(options.data) == 1 else options.data
    columns = getattr(options, "columns", None)
    audit = Audit.of(DataSettings(data, test_data=options.test_data, columns=columns))
    if audit.counts:
        table = Table("Class", box=None, show_footer=True)
        for split, counts in audit.counts.items():
            table.add_column(split, f"{sum(counts.values()):,}", justify="right")
        for label in audit.counts["train"]:
            table.add_row(Text(label), *(f"{part[label]:,}" for part in audit.counts.values()))
        console.show(table)
        print(*audit.notes, sep="\n")
    for title, lines in audit.findings.items():
        if lines or audit.counts:
            print(f"{title}: {len(lines)}", *(f"  {line}" for line in lines), sep="\n")
    if audit.faults:
        raise InputError("\n".join(audit.faults))
