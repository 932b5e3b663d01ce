"""The options that say how to reach the SDK, for the commands and for pytest alike."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

# What --partials takes: our names for the types, and the SDK's.
PARTIALS_NAMES = {"float32": "float32", "float16": "float16", "float": "float32", "half": "float16"}


class Option(NamedTuple):
    """With `many`, it may be given more than once."""

    help: str
    metavar: str | None = None
    parse: Callable[[str], object] = str
    choices: Sequence[str] | None = None
    default: str | None = None
    many: bool = False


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


# Each can also be set in the environment or in pytest's configuration: --sdk-python as
# IPUVERIFY_SDK_PYTHON or ipuverify_sdk_python.
SDK_OPTIONS = {
    "sdk-python": Option(
        metavar="PATH",
        help="the interpreter that has the SDK and popxl-addons (default: python3)",
    ),
    "sdk-enable": Option(
        many=True,
        metavar="SCRIPT",
        help="a script to source for the worker alone; may be given more than once",
    ),
    "sdk-host": Option(
        metavar="HOST",
        help="reach the SDK over ssh: a host's name, or an execnet spec such as ssh=HOST",
    ),
    "sdk-source": Option(
        many=True,
        metavar="DIR",
        help="a folder that your graph builders import from; may be given more than once",
    ),
    "poptransformer": Option(
        metavar="DIR",
        help="a built checkout of PopTransformer on the SDK's host, for its custom ops",
    ),
    "emulator-python": Option(
        metavar="PATH",
        help="run the emulator in a worker under this interpreter, for builders that need it",
    ),
    "sdk-timeout": Option(
        parse=positive_number,
        metavar="SECONDS",
        help="how long a compile or a run may take before its case is lost (default: 900)",
    ),
    "sdk-wait": Option(
        parse=positive_number,
        metavar="SECONDS",
        help="how long to wait for IPUs that another program holds (default: 120)",
    ),
    "max-ipus": Option(
        parse=whole_number(1),
        metavar="N",
        help="the most IPUs to hold at once, over all of xdist's workers",
    ),
    "max-minutes": Option(
        parse=positive_number,
        metavar="MINUTES",
        help="skip whatever is left after this long",
    ),
}


def destination(name: str) -> str:
    """An option's name among parsed arguments and in pytest's configuration."""
    return f"ipuverify_{name.replace('-', '_')}"
