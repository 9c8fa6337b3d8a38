"""`tf-robust generate`: trains a generator on the real images, and samples it into shards."""

from typing import Any

from tf_robust.recipes import jobs


def run(flags: dict[str, Any]) -> None:
    jobs.generate(**flags)
