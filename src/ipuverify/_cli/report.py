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
    from ipuverify._errors import UsageError
    from ipuverify._report.publish import publish
    from ipuverify._report.report import Report
    from ipuverify._words import count, printable

    if args.baselines and not args.baselines.is_dir():
        raise UsageError(f"--baselines {args.baselines}: no such folder")
    report = Report.read(
        args.runs, baseline=args.baseline, baselines=args.baselines, partial=args.partial
    )
    run, failures = report.run, report.failures
    page = publish(report, args.out or run.parts[-1].folder)
    history = f", after {count(len(report.nights) - 1, 'earlier run')}" * bool(report.nights)
    lines = [
        f"{', '.join(str(part.folder) for part in run.parts)}{history}",
        *(f"{machine.name}: {report.describe(machine)}" for machine in run.machines),
        *report.unfinished,
        *(f"failed: {failure.get('id') or failure['test']}" for failure in failures[:20]),
        *report.lines(),
        *(f"warning: {message}" for message in run.warnings),
        f"{report.headline.title}: {report.headline.text}",
        f"report: {page}",
    ]
    print(*map(printable, lines), sep="\n")
    return report.headline.status
