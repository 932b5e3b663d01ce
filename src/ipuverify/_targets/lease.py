"""Shares a run's IPUs among xdist's workers on one machine.

Each IPU is a byte of an empty file. A worker locks all that it needs in one step and never asks
for more while it holds any, so there is no deadlock; the system unlocks those of a dead worker.
"""

import fcntl
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path


def lease_file(run: str) -> Path:
    return Path(tempfile.gettempdir(), f"ipuverify-{run}.lease")


class Lease:
    def __init__(self, run: str) -> None:
        self._file = os.open(lease_file(run), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._held = 0

    def take(self, count: int, total: int, *, in_time: Callable[[], bool]) -> bool:
        """Waits for an aligned run of `count` of the `total` IPUs, while `in_time()`."""
        if self._held == count:
            return True
        self.give_back()
        # Whoever holds the byte after the IPUs is served next, so a large request is not starved.
        if not self._lock_any([total], 1, in_time):
            return False
        try:
            if self._lock_any(list(range(0, total - count + 1, count)), count, in_time):
                self._held = count
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, total)
        return bool(self._held)

    def _lock_any(self, starts: list[int], length: int, in_time: Callable[[], bool]) -> bool:
        while in_time():
            for start in starts:
                try:
                    fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
                except (BlockingIOError, PermissionError):
                    continue
                return True
            time.sleep(0.02)
        return False

    def give_back(self) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN)
        self._held = 0
