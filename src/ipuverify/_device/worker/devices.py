"""Waits for IPUs that another program holds, but not for the SDK's 10,000 seconds."""

from __future__ import annotations

import time
from typing import Any

from ipuverify._errors import DeviceError, Unsupported

patience = 0.0
"""Seconds to wait. Only the worker sets it: nobody else holds an in-process emulator's IPUs."""


class Busy(DeviceError):
    def __init__(self) -> None:
        super().__init__(f"the IPUs were still busy after {patience:g} s (see gc-monitor)")


def acquire(ipus: int) -> Any:
    """An attached `popart.DeviceInfo`. A slow attempt is never cut short."""
    import popart

    # `tryAcquireAvailableDevice` gives None both for a busy device and for one that is not there.
    if not popart.DeviceManager().enumerateDevices(numIpus=ipus):
        raise Unsupported(f"needs {ipus} IPUs, and the host has no device of that size")
    deadline = time.monotonic() + patience
    while (device := popart.DeviceManager().tryAcquireAvailableDevice(ipus)) is None:
        if time.monotonic() >= deadline:
            raise Busy
        time.sleep(0.2)
    return device
