"""The options of a run, for both `ipuverify run` and pytest."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ipuverify._profiles import PROFILES
from ipuverify._targets import TARGETS

RUNS = "ipuverify-runs"


def whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        return int(text)

    return parse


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


def add_run_options(add: Callable[..., Any], *names: str, prefix: str = "") -> None:
    """pytest's spellings have a prefix, so that they cannot clash with a project's own options."""
    for name in names or RUN_OPTIONS:
        add(f"--{prefix}{name}", dest=f"ipuverify_{name.replace('-', '_')}", **RUN_OPTIONS[name])
