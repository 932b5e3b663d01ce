"""Say which targets can run here, and how to mend those that cannot.

Runs a few tiny graphs on each target, beginning with the calls that a real SDK is likeliest to
refuse. A target that is missing is an error only when --target names it.
"""

import argparse

from ipuverify._plugin.options import add_sdk_options
from ipuverify._spec.names import TARGETS
from ipuverify._targets import open_target


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", choices=TARGETS, action="append", help="default: all of them")
    add_sdk_options(parser)


def main(args: argparse.Namespace) -> int:
    from ipuverify._jobs.doctor import examine

    return examine(args.target, lambda name: open_target(name, args))
