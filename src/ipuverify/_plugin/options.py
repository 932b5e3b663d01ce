"""The options of a run, and how they join a command's parser or pytest's."""

import argparse
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ipuverify._jobs.suites.profiles import PROFILES
from ipuverify._spec.names import TARGETS
from ipuverify._targets.options import SDK_OPTIONS, Option, destination, whole_number

# pytest's spellings have this, so that they cannot clash with a project's own options.
PREFIX = "ipuverify-"

RUN_OPTIONS = {
    "profile": Option(
        choices=list(PROFILES),
        default="quick",
        help="quick (the default) repeats the same cases; nightly draws more, from a fresh seed",
    ),
    "target": Option(
        choices=TARGETS,
        many=True,
        help="where graphs run (default: emulator); may be given more than once",
    ),
    "seed": Option(parse=whole_number(0), metavar="N", help="repeat the cases of this seed"),
    "examples": Option(
        parse=whole_number(1),
        metavar="N",
        help="cases to draw for each test, in place of the profile's number",
    ),
    "out": Option(parse=Path, metavar="DIR", help="the run's folder; must hold no earlier run"),
    "tolerances": Option(
        parse=Path,
        metavar="FILE",
        help="rows to lay over the packaged tolerance table",
    ),
    "like": Option(
        parse=Path,
        metavar="RUN_DIR",
        help="run the cases of that run again, in place of drawing any, and compare with it",
    ),
    "waivers": Option(
        parse=Path,
        metavar="FILE",
        help="known failures, which are reported but do not fail the run",
    ),
    "reports": Option(
        choices=["all", "text", "none"],
        help="what to write beside the record; text leaves out the page "
        "(default: $IPUVERIFY_REPORTS, or all)",
    ),
}


def add_options(
    add: Callable[..., object], options: Mapping[str, Option], prefix: str = ""
) -> None:
    """`add` is a parser's `add_argument`, or pytest's `addoption`."""
    for name, option in options.items():
        add(
            f"--{prefix}{name}",
            dest=destination(name),
            action="append" if option.many else "store",
            type=option.parse,
            choices=option.choices,
            default=option.default,
            metavar=option.metavar,
            help=option.help,
        )


def add_run_options(add: Callable[..., object], *names: str) -> None:
    add_options(add, {name: RUN_OPTIONS[name] for name in names or RUN_OPTIONS})


def add_sdk_options(parser: argparse.ArgumentParser) -> None:
    """`open_target` reads the parsed arguments."""
    add_options(parser.add_argument_group("reaching the SDK").add_argument, SDK_OPTIONS)


def as_arguments(options: object, names: Iterable[str], prefix: str = "") -> list[str]:
    """Those of the named options that were given, as a command line."""
    arguments = []
    for name in names:
        given = getattr(options, destination(name), None)
        values = given if isinstance(given, list) else [given]
        arguments += [f"--{prefix}{name}={value}" for value in values if value is not None]
    return arguments
