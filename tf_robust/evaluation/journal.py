"""Keeps an evaluation's progress on disk, so that an interrupted one resumes."""

import hashlib
import json
import logging
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from tf_robust.evaluation.driver import Driver
from tf_robust.ground import files

_SECONDS_BETWEEN_SAVES = 10
_LAYOUT = 2
"""Changes with the suites, so that progress made by other attacks is never taken for theirs."""

_log = logging.getLogger(__name__)


class Journal:
    """The finished stages of one block in one norm. Without a `folder` it keeps nothing.

    Args:
        identity: Everything that decides the outcome. Progress under another is never read.
    """

    def __init__(self, folder: Path | None, identity: Any, driver: Driver) -> None:
        self._driver, self.done = driver, set[str]()
        name = hashlib.sha256(repr((_LAYOUT, identity)).encode()).hexdigest()[:24]
        self._path = folder / f"{name}.npz" if folder else None
        self._saved_at = time.monotonic()
        if self._path and self._path.exists():
            try:
                with np.load(self._path) as archive:
                    state = dict(archive)
            except (zipfile.BadZipFile, ValueError, EOFError):
                _log.warning("%s is damaged, so those images are attacked afresh.", self._path)
                return
            self.done, driver.notes = set(state["done"].tolist()), json.loads(str(state["notes"]))
            driver.ledger.set_state(state)
            _log.info("Resuming the evaluation after %d finished attack runs.", len(self.done))

    def finish(self, stage: str) -> None:
        self.done.add(stage)
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        if self._path:
            state: dict[str, Any] = self._driver.ledger.get_state()
            state["done"] = np.array(sorted(self.done), str)
            state["notes"] = json.dumps(self._driver.notes)
            with files.atomic(self._path) as draft:
                np.savez(draft, **state)
            self._saved_at = time.monotonic()
