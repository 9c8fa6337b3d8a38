"""`tf-robust check`: what a dataset holds, and what is wrong with it."""

import collections
from types import SimpleNamespace

from rich.table import Table
from rich.text import Text

from tf_robust.cli import console
from tf_robust.data.audit import Audit
from tf_robust.data.listing import readable
from tf_robust.data.pool import sorted_names
from tf_robust.ground.errors import InputError

_SIZES_SHOWN = 5


def run(options: SimpleNamespace) -> None:
    audit = Audit()
    for source in options.data:
        audit.add(source)
    if options.test_data:
        audit.add(options.test_data, "test")
    console.show(_counts(audit))
    sizes = collections.Counter(item.size for item in audit.items)
    common = [
        f"{width}×{height} ({count:,})"
        for (height, width), count in sizes.most_common(_SIZES_SHOWN)
    ]
    print(f"Sizes, {len(sizes):,} in all: {', '.join(common)}")

    groups = audit.duplicates()
    leaks = [group for group in groups if len({item.split for item in group}) > 1]
    findings = {
        "Unreadable files": audit.unreadable,
        "Duplicates across splits": [" = ".join(item.place for item in group) for group in leaks],
        "Duplicates in different classes": [
            " = ".join(item.place for item in group)
            for group in groups
            if len({item.label for item in group}) > 1
        ],
    }
    for title, lines in findings.items():
        print(f"{title}: {len(lines)}", *(f"  {readable(line)}" for line in lines), sep="\n")
    if audit.unreadable or leaks:
        raise InputError(
            "Unreadable files stop training, and duplicates across splits flatter the scores. "
            "Remove those above."
        )


def _counts(audit: Audit) -> Table:
    counts = collections.Counter((item.label, item.split) for item in audit.items)
    splits = [name for name in ("train", "validation", "test") if any(name == s for _, s in counts)]
    table = Table("Class", box=None, show_footer=True)
    for split in splits:
        total = sum(count for (_, owner), count in counts.items() if owner == split)
        table.add_column(split, f"{total:,}", justify="right")
    for label in sorted_names({label for label, _ in counts}):
        table.add_row(Text(label), *(f"{counts[label, split]:,}" for split in splits))
    return table
