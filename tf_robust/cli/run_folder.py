"""Claims a folder for one run, so that nothing in it is ever overwritten by another."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tf_robust.cli import bindings, own_code
from tf_robust.ground import files
from tf_robust.ground.errors import InputError
from tf_robust.runtime import cluster

RECORD = "run.json"

_OUTPUTS = (
    "config.gin",
    "checkpoints",
    own_code.FOLDER,
    "model.keras",
    "saved_model",
    "results.json",
    "report.html",
    "generator.keras",
    "samples",
    "results.csv",
)
_WORK = (
    "checkpoints/*/step_*.npz",
    ".evaluation/*.npz",
    "*.keras",
    "results.json",
    "samples/*.npz",
    "trials/*/run.json",
)


@contextlib.contextmanager
def claim(
    folder: Path,
    command: str,
    identity: Mapping[str, Any],
    *,
    config: str | None = None,
    free: Sequence[str] = (),
    notes: Mapping[str, Any] | None = None,
) -> Iterator[None]:
    """Holds `folder` while it is new, or belongs to this very run.

    Args:
        identity: What must be unchanged for a run to resume, such as digests of its data.
        config: The operative config, which must be unchanged too but for the bindings in `free`.
            So must the modules that it imports.
        notes: Further facts to record for later commands.
    """
    chief, identity = cluster.is_chief(), {**identity, **own_code.digests(config or "")}
    with _locked(folder) if chief else contextlib.nullcontext():
        if (folder / RECORD).exists():
            # A run that failed before it had anything to lose must not block its own correction.
            if any(next(folder.glob(pattern), None) for pattern in _WORK):
                _check_same(folder, command, identity, config, free)
        elif chief and (taken := [name for name in _OUTPUTS if (folder / name).exists()]):
            raise InputError(
                f"{folder} already holds {taken[0]}, from something else. Choose a new --workdir."
            )
        if chief:
            for draft in folder.rglob(".*.draft*"):  # Left by a process that was killed.
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
            files.write_json(
                folder / RECORD, {"command": command, "identity": identity, **(notes or {})}
            )
            if config is not None:
                files.write_text(folder / "config.gin", config)
                own_code.keep(config, folder)
        yield


def record(folder: Path) -> dict[str, Any]:
    """What `claim` noted about the run in `folder`, or nothing if it holds none."""
    return files.read_json(folder / RECORD) if (folder / RECORD).is_file() else {}


def _check_same(
    folder: Path, command: str, identity: Mapping[str, Any], config: str | None, free: Sequence[str]
) -> None:
    stored = record(folder)
    if stored["command"] != command:
        raise InputError(f"{folder} holds a run of `{stored['command']}`. Choose a new --workdir.")
    changes = []
    if config is not None and (folder / "config.gin").exists():
        old = bindings.read((folder / "config.gin").read_text("utf-8-sig"))
        new = bindings.read(config)
        changes += [
            f"{key} was {old[key]}, and is now {new[key]}"
            for key in old
            if old[key] != new.get(key, old[key]) and f"{key.name}.{key.parameter}" not in free
        ]
    changes += [
        f"the {name} changed"
        for name, was in stored["identity"].items()
        if identity.get(name) != was
    ]
    if changes:
        raise InputError(
            f"{folder} holds a different run: {'; '.join(changes[:5])}. Choose a new --workdir, "
            "or repeat the original command to resume."
        )


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system releases the lock when the process ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / ".lock", os.O_CREAT | os.O_RDWR, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another process is working in {folder}. Wait for it, or choose a new --workdir."
            ) from None
        yield
    finally:
        os.close(descriptor)
