"""Run unchanged popxl code on the emulator.

The program and every Python process that it starts find the emulator in place of the SDK.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys

from ipuverify._device.emulator import IPUS_VARIABLE, environment, whole_number_setting
from ipuverify._errors import UsageError

_PROBE = "import sys, numpy; print(sys.version_info >= (3, 8))"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--python PATH] [--seed N] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument(
        "--python",
        metavar="PATH",
        help="the application's own Python, 3.8 or later with numpy (default: this one)",
    )
    parser.add_argument(
        "--seed",
        type=int,
        metavar="N",
        help="shuffle the orders that the SDK does not promise (default: natural order)",
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")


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


def _program(module: list[str] | None, script: list[str]) -> list[str]:
    if module:
        return ["-m", *module, *script]  # argparse gives `script` whatever follows a `--`
    script = script[1:] if script[:1] == ["--"] else script
    if module is not None or not script:
        raise UsageError("emulate needs a script, or -m and a module")
    if not os.path.exists(script[0]):
        raise UsageError(f"{script[0]}: no such script")
    return script


def _run(command: list[str], variables: dict[str, str]) -> int:
    """The program's status, as a shell would give it. It decides what a signal means."""
    with subprocess.Popen(command, env=variables) as child:
        previous = signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        while child.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):  # the terminal sent it to both
                child.wait()
        signal.signal(signal.SIGTERM, previous)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def main(args: argparse.Namespace) -> int:
    if args.seed is not None and args.seed < 0:
        raise UsageError(f"--seed must be 0 or more, not {args.seed}")
    try:
        whole_number_setting(IPUS_VARIABLE)
    except ValueError as error:
        raise UsageError(str(error)) from None
    program = _program(args.module, args.script)
    return _run([_interpreter(args.python), *program], {**os.environ, **environment(args.seed)})
