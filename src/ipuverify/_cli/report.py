"""Make the tolerance regression report.

Judges the latest of the given runs against a baseline, merging the parts of a split run, and
draws the earlier ones as history. The status is 1 on a failure or a regression.
"""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN_DIR", help="a run's folder, or a folder of them")
    add(
        "--baseline",
        type=Path,
        metavar="RUN_DIR",
        help="the run to compare with (default: the accepted baseline, if there is one)",
    )
    add("--baselines", type=Path, metavar="DIR", help="default: reports/baselines")
    add("--partial", action="store_true", help="the run is a selection, so no row has vanished")
    add("--out", type=Path, metavar="DIR", help="where to write (default: the latest run's folder)")


def main(args: argparse.Namespace) -> int:
    from ipuverify._jobs.report import report

    return report(
        args.runs,
        baseline=args.baseline,
        baselines=args.baselines,
        partial=args.partial,
        out=args.out,
    )
