"""Run unchanged popxl code on the emulator.

The program and every Python process that it starts find the emulator in place of the SDK.
"""

import argparse
import os

from ipuverify._errors import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION ...] (SCRIPT | -m MODULE) [ARGUMENT ...]"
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
        "--capture", metavar="DIR", help="keep every tensor in this folder, for `ipuverify locate`"
    )
    parser.add_argument(
        "--max-gigabytes", type=float, metavar="N", help="the capture's limit (default: 8)"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")


def _program(module: list[str] | None, script: list[str]) -> list[str]:
    if module:
        return ["-m", *module, *script]  # argparse gives `script` whatever follows a `--`
    script = script[1:] if script[:1] == ["--"] else script
    if module is not None or not script:
        raise UsageError("emulate needs a script, or -m and a module")
    if not os.path.exists(script[0]):
        raise UsageError(f"{script[0]}: no such script")
    return script


def main(args: argparse.Namespace) -> int:
    from ipuverify._jobs.emulate import emulate

    return emulate(
        _program(args.module, args.script),
        python=args.python,
        seed=args.seed,
        capture=args.capture,
        max_gigabytes=args.max_gigabytes,
    )
