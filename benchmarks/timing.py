"""Times rivals by turns, so that a machine's changing load falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

Work = Callable[[], int]
"""Does some work, waits for it to finish, and returns the number of images that it covered."""


def compare(title: str, rivals: Mapping[str, Work], rounds: int) -> None:
    """Prints each rival's median rate after a warm-up, and the first one's ratio to it."""
    rates: dict[str, list[float]] = {name: [] for name in rivals}
    for work in rivals.values():
        work()
    for _ in range(rounds):
        for name, work in rivals.items():
            start = time.perf_counter()
            rates[name].append(work() / (time.perf_counter() - start))
    print(title)
    ours = statistics.median(next(iter(rates.values())))
    for name, measured in rates.items():
        rate = statistics.median(measured)
        print(f"  {name:<34}{rate:>10,.1f} images/s   ours is {ours / rate:.2f}×", flush=True)
