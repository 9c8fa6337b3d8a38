"""`tf-robust list`: the bundled gin files, a line each."""

from types import SimpleNamespace

from tf_robust.cli import bundled


def run(options: SimpleNamespace) -> None:
    summaries = bundled.summaries()
    width = max(map(len, summaries))
    for name, summary in summaries.items():
        print(f"{name:<{width}}  {summary}")
