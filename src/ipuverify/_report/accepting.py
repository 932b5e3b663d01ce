"""Stores a run as the baseline, and says what that lets through."""

from collections.abc import Sequence
from pathlib import Path

from ipuverify._errors import UsageError
from ipuverify._record.files import write_whole
from ipuverify._record.history import latest_records
from ipuverify._record.run import Run
from ipuverify._report.baseline import Baseline, baseline_path, baseline_text, baselines_folder
from ipuverify._report.report import Report
from ipuverify._words import count, printable


def accept(paths: Sequence[Path], baselines: Path | None = None) -> list[str]:
    """Returns what to tell the user."""
    records = {record.resolve(): record for path in paths for record in latest_records(path)}
    run, folder = Run.read(records.values()), baselines_folder(baselines)
    if len({part.start.get("model") for part in run.parts}) > 1:
        raise UsageError("these runs are not all of the suites, or all of one model")
    headline = Report(run).headline
    if headline.status:
        advice = "; fix or waive what fails" * (headline.title == "Failed")
        raise UsageError(f"not accepted: {headline.text}{advice}")
    try:
        lines = Report(run, Baseline.accepted(folder, run)).lines()
    except UsageError:
        lines = ["the earlier baseline could not be read"]
    for machine in run.machines:
        rows = sum(1 for key, row in run.rows.items() if key.machine == machine and row.judged)
        if rows:
            path = baseline_path(folder, machine, run.model)
            write_whole(path, baseline_text(run, machine))
            lines.append(f"accepted {count(rows, 'row')} for {machine.name}: {path}")
    return list(map(printable, lines))
