"""`tf-robust list`: the bundled gin files, a line each."""

from typing import Any

from tf_robust.recipes import bundled


def run(flags: dict[str, Any]) -> None:
    summaries = bundled.summaries()
    width = max(map(len, summaries))
    for name, summary in summaries.items():
        print(f"{name:<{width}}  {summary}")
