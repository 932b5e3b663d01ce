"""Run a Python program with the emulator in place of the SDK."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence

from ipuverify._device import emulator
from ipuverify._device.emulator.capturing import folder
from ipuverify._errors import UsageError

_PROBE = "import sys, numpy; print(sys.version_info >= (3, 8))"


def _interpreter(name: str | None) -> str:
    if name is None:
        return sys.executable
    path = shutil.which(os.path.expanduser(name))
    if path is None:
        raise UsageError(f"--python {name}: no such executable")
    try:
        probe = subprocess.run([path, "-c", _PROBE], stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise UsageError(f"--python {name}: {error.strerror}") from None
    if b"True" not in probe.stdout.splitlines():
        raise UsageError(f"--python {name}: not Python 3.8 or later with numpy installed")
    return path


def _run(command: list[str], variables: dict[str, str]) -> int:
    """The program's status, as a shell would give it. It decides what a signal means."""
    with subprocess.Popen(command, env=variables) as child:
        previous = signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        while child.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):  # the terminal sent it to both
                child.wait()
        signal.signal(signal.SIGTERM, previous)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def emulate(
    program: Sequence[str],
    *,
    python: str | None = None,
    seed: int | None = None,
    capture: str | None = None,
    max_gigabytes: float | None = None,
) -> int:
    """Run `python *program`, and return its status."""
    if seed is not None and seed < 0:
        raise UsageError(f"--seed must be 0 or more, not {seed}")
    if capture is None and max_gigabytes is not None:
        raise UsageError("--max-gigabytes limits a capture, so it needs --capture")
    try:
        emulator.whole_number_setting(emulator.IPUS_VARIABLE)
    except ValueError as error:
        raise UsageError(str(error)) from None
    command = [_interpreter(python), *program]
    variables = {**os.environ, **emulator.environment(seed)}
    if capture is not None:
        limit = folder.DEFAULT_GIGABYTES if max_gigabytes is None else max_gigabytes
        variables[emulator.CAPTURE_VARIABLE] = str(folder.create(capture, limit))
    return _run(command, variables)
