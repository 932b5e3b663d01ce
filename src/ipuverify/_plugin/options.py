"""The options of a run, for both the commands and pytest."""

import argparse
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ipuverify._jobs.suites.profiles import PROFILES
from ipuverify._targets import TARGETS

RUNS = "ipuverify-runs"
OUT_OF_TIME = "--max-minutes ran out"


def whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        return int(text)

    return parse


def positive_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number <= 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and up to a million")
    return number


RUN_OPTIONS: dict[str, dict[str, Any]] = {
    "profile": {
        "choices": list(PROFILES),
        "default": "quick",
        "help": "quick (the default) repeats the same cases; nightly draws more, from a fresh seed",
    },
    "target": {
        "choices": TARGETS,
        "action": "append",
        "help": "where graphs run (default: emulator); may be given more than once",
    },
    "seed": {"type": whole_number(0), "metavar": "N", "help": "repeat the cases of this seed"},
    "examples": {
        "type": whole_number(1),
        "metavar": "N",
        "help": "cases to draw for each test, in place of the profile's number",
    },
    "out": {"type": Path, "metavar": "DIR", "help": "the run's folder; must hold no earlier run"},
    "tolerances": {
        "type": Path,
        "metavar": "FILE",
        "help": "rows to lay over the packaged tolerance table",
    },
    "like": {
        "type": Path,
        "metavar": "RUN_DIR",
        "help": "run the cases of that run again, in place of drawing any, and compare with it",
    },
    "waivers": {
        "type": Path,
        "metavar": "FILE",
        "help": "known failures, which are reported but do not fail the run",
    },
    "reports": {
        "choices": ["all", "text", "none"],
        "help": "what to write beside the record; text leaves out the page "
        "(default: $IPUVERIFY_REPORTS, or all)",
    },
}

# These have one spelling everywhere. Each can also be set in the environment or in pytest's
# configuration: --sdk-python as IPUVERIFY_SDK_PYTHON or ipuverify_sdk_python.
SDK_OPTIONS: dict[str, dict[str, Any]] = {
    "sdk-python": {
        "metavar": "PATH",
        "help": "the interpreter that has the SDK and popxl-addons (default: python3)",
    },
    "sdk-enable": {
        "action": "append",
        "metavar": "SCRIPT",
        "help": "a script to source for the worker alone; may be given more than once",
    },
    "sdk-host": {
        "metavar": "HOST",
        "help": "reach the SDK over ssh: a host's name, or an execnet spec such as ssh=HOST",
    },
    "sdk-source": {
        "action": "append",
        "metavar": "DIR",
        "help": "a folder that your graph builders import from; may be given more than once",
    },
    "poptransformer": {
        "metavar": "DIR",
        "help": "a built checkout of PopTransformer on the SDK's host, for its custom ops",
    },
    "emulator-python": {
        "metavar": "PATH",
        "help": "run the emulator in a worker under this interpreter, for builders that need it",
    },
    "sdk-timeout": {
        "type": positive_number,
        "metavar": "SECONDS",
        "help": "how long a compile or a run may take before its case is lost (default: 900)",
    },
    "sdk-wait": {
        "type": positive_number,
        "metavar": "SECONDS",
        "help": "how long to wait for IPUs that another program holds (default: 120)",
    },
    "max-ipus": {
        "type": whole_number(1),
        "metavar": "N",
        "help": "the most IPUs to hold at once, over all of xdist's workers",
    },
    "max-minutes": {
        "type": positive_number,
        "metavar": "MINUTES",
        "help": "skip whatever is left after this long",
    },
}


def destination(name: str) -> str:
    """An option's name among parsed arguments and in pytest's configuration."""
    return f"ipuverify_{name.replace('-', '_')}"


def add_run_options(add: Callable[..., Any], *names: str, prefix: str = "") -> None:
    """pytest's spellings have a prefix, so that they cannot clash with a project's own options."""
    for name in names or RUN_OPTIONS:
        add(f"--{prefix}{name}", dest=destination(name), **RUN_OPTIONS[name])


def add_sdk_options(parser: Any) -> None:
    """For a command's parser or a group of pytest's. `open_target` reads the parsed arguments."""
    if isinstance(parser, argparse.ArgumentParser):
        add = parser.add_argument_group("reaching the SDK").add_argument
    else:
        add = parser.addoption
    for name, option in SDK_OPTIONS.items():
        add(f"--{name}", dest=destination(name), **option)


def as_arguments(options: object, names: Iterable[str], prefix: str = "") -> list[str]:
    """Those of the named options that were given, as a command line."""
    arguments = []
    for name in names:
        given = getattr(options, destination(name), None)
        values = given if isinstance(given, list) else [given]
        arguments += [f"--{prefix}{name}={value}" for value in values if value is not None]
    return arguments
