"""Waits for IPUs that another program holds, but not for the SDK's 10,000 seconds."""

from __future__ import annotations

import contextlib
import signal
import time
from typing import Callable, Iterator, TypeVar

from ipuverify._errors import DeviceError

T = TypeVar("T")

patience = 0.0
"""Seconds to wait. Only the worker sets it: nobody else holds an in-process emulator's IPUs."""


class Busy(DeviceError):
    def __init__(self) -> None:
        super().__init__(f"the IPUs were still busy after {patience:g} s (see gc-monitor)")


def patiently(attempt: Callable[[], T | None]) -> T:
    """Calls `attempt` until it gives something."""
    deadline = time.monotonic() + patience
    while (result := attempt()) is None:
        if time.monotonic() >= deadline:
            raise Busy
        time.sleep(0.2)
    return result


@contextlib.contextmanager
def bounded_wait(attached: Callable[[], bool]) -> Iterator[None]:
    """Interrupts the loop in which popxl polls for a device, whose limit cannot be set."""

    def give_up(*_: object) -> None:
        if not attached():
            raise Busy

    with contextlib.ExitStack() as restore:
        if patience:
            restore.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, give_up))
            restore.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, patience)
        try:
            yield
        except RuntimeError as error:
            if "waiting for an available device" in str(error):
                raise Busy from None
            raise
