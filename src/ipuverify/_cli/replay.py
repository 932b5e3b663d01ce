"""Run a saved failure again, here or on another target.

A run leaves a file for each failure under its failures/ folder. For a layer of your own, run this
from your project's folder.
"""

import argparse
from pathlib import Path

from ipuverify._plugin.options import add_run_options, add_sdk_options
from ipuverify._spec.names import TARGETS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a file from a run's failures/")
    parser.add_argument("--target", choices=TARGETS, help="default: the one that it failed on")
    add_run_options(parser.add_argument, "tolerances")
    add_sdk_options(parser)


def main(args: argparse.Namespace) -> int:
    from ipuverify._jobs.replay import replay

    return replay(args.file, target=args.target, tolerances=args.ipuverify_tolerances, sdk=args)
