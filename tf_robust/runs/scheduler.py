"""Runs a sweep's trials, a process each."""

import ctypes
import dataclasses
import functools
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

import tensorflow as tf

from tf_robust.runs.folder import RunFolder

_PR_SET_PDEATHSIG = 1

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a sweep.

    Attributes:
        point: Its value on each axis of the grid.
        arguments: The flags with which `tf-robust train` runs it.
    """

    point: dict[str, str]
    folder: RunFolder
    arguments: list[str]

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def finished(self) -> bool:
        return self.folder.results.exists()


def gpus() -> list[str]:
    """Each visible GPU, as CUDA_VISIBLE_DEVICES names it."""
    count = len(tf.config.list_physical_devices("GPU"))
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else list(map(str, range(count)))


def run_all(trials: Sequence[Trial], devices: Sequence[str], jobs: int) -> None:
    """Keeps `jobs` trials going, each on one of `devices`, and carries on past any that fails."""
    waiting = list(trials)
    running: dict[int, tuple[Trial, subprocess.Popen[bytes]]] = {}
    if in_main_thread := threading.current_thread() is threading.main_thread():
        outer = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        while waiting or running:
            for slot in range(jobs):
                if slot in running and running[slot][1].poll() is not None:
                    _tell_end(*running.pop(slot))
                if slot not in running and waiting:
                    trial = waiting.pop(0)
                    _log.info(
                        "Trial %d of %d: %s",
                        len(trials) - len(waiting),
                        len(trials),
                        trial.name,
                    )
                    running[slot] = trial, _start(trial, devices, slot, jobs)
            time.sleep(0.1)
    finally:
        if in_main_thread:
            signal.signal(signal.SIGTERM, outer)
        for _, process in running.values():
            process.terminate()  # It saves a checkpoint first.
        for _, process in running.values():
            process.wait()


def last_words(trial: Trial) -> str:
    lines = (
        trial.folder.log.read_text("utf-8", "replace").splitlines()
        if trial.folder.log.exists()
        else []
    )
    return next((line for line in reversed(lines) if "Error" in line), "It left no results.")


def _start(trial: Trial, devices: Sequence[str], slot: int, jobs: int) -> subprocess.Popen[bytes]:
    environment = {name: value for name, value in os.environ.items() if name != "TF_CONFIG"}
    if devices:
        environment["CUDA_VISIBLE_DEVICES"] = devices[slot % len(devices)]
        if jobs > len(devices):
            environment["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    trial.folder.path.mkdir(parents=True, exist_ok=True)
    with trial.folder.log.open("wb") as log:
        # In a group of its own, a trial gets one signal from Ctrl-C and not two.
        return subprocess.Popen(
            [sys.executable, "-m", "tf_robust", "train", *trial.arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            process_group=0,
            # Linux then tells the trial to stop when the sweep dies, even by SIGKILL.
            preexec_fn=functools.partial(
                ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM
            ),
        )


def _tell_end(trial: Trial, process: subprocess.Popen[bytes]) -> None:
    if not trial.finished:
        _log.warning(
            "%s failed with status %d. %s", trial.name, process.returncode, last_words(trial)
        )
