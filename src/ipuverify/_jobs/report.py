"""Judges the latest of some runs against its baseline, and leaves the reports."""

from collections.abc import Sequence
from pathlib import Path

from ipuverify._errors import ExitStatus
from ipuverify._report.publish import publish
from ipuverify._report.report import Report
from ipuverify._words import count, printable

_MOST_FAILURES = 20


def report(
    runs: Sequence[Path],
    *,
    baseline: Path | None,
    baselines: Path | None,
    partial: bool,
    out: Path | None,
) -> ExitStatus:
    judged = Report.read(runs, baseline=baseline, baselines=baselines, partial=partial)
    run = judged.run
    page = publish(judged, out or run.segments[-1].folder)
    history = f", after {count(len(judged.nights) - 1, 'earlier run')}" if judged.nights else ""
    lines = [
        f"{', '.join(str(segment.folder) for segment in run.segments)}{history}",
        *(f"{machine.name}: {judged.describe(machine)}" for machine in run.machines),
        *judged.unfinished,
        *(f"failed: {failure.name}" for failure in judged.failures[:_MOST_FAILURES]),
        *judged.gap_lines(),
        *judged.baseline_lines(),
        *(f"warning: {message}" for message in run.warnings),
        f"{judged.headline.title}: {judged.headline.text}",
        f"report: {page}",
    ]
    print(*map(printable, lines), sep="\n")
    return judged.headline.status
