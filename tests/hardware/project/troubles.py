"""A builder that multiplies by a gain, and gets into the trouble that its case names."""

import os
import pathlib
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import popart
import popxl

_held = []
_session = popxl.Session


class poplar_system_runtime_error(Exception):
    pass


class OutOfMemoryException(Exception):
    pass


def crash():
    print("last words", file=sys.stderr)
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print("last words")
    pathlib.Path(os.environ["TMPDIR"], "hanging").touch()
    time.sleep(600)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def occupy():
    _held.extend(device for device in popart.DeviceManager().enumerateDevices() if device.attach())


def vacate():
    while _held:
        _held.pop().detach()


def occupy_for_a_while():
    occupy()
    threading.Timer(3, vacate).start()


def link_down():
    raise poplar_system_runtime_error("link training failed")


def too_large():
    raise OutOfMemoryException("Out of memory on tile 0")


class poplar_exception(Exception):
    pass


def refuse(*_, **__):
    popxl.Session = _session
    raise poplar_exception("no group of one\nin gcl::allReduce")


def typo():
    return popxl.ops.add(1)


def alone():
    """Fails if another worker has IPUs at the same time."""
    claim = pathlib.Path(os.environ["TMPDIR"], "claim")
    claim.touch(exist_ok=False)
    time.sleep(0.05)
    claim.unlink()


def build(x, hidden, trouble=None, at=None):
    """`at` is the one set of data, counting from 1, that has the trouble; by default, all do."""
    gain = popxl.variable(np.zeros(hidden), x.dtype)
    loads = []
    if trouble == "refused":
        popxl.Session = refuse

    def load(weights):
        loads.append(None)
        marker = pathlib.Path(os.environ["TMPDIR"], f"had-{trouble}")
        if trouble in globals() and (at is None or (at == len(loads) and not marker.exists())):
            marker.touch()
            globals()[trouble]()
        return {gain: weights["gain"]}

    return x + gain if trouble == "wrong" else x * gain, load
