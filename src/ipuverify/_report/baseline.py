"""What a run is compared with: an accepted baseline for each target and chip, or another run."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from ipuverify._errors import UsageError
from ipuverify._record.files import file_name
from ipuverify._record.history import latest_records
from ipuverify._record.rows import Machine, RowKey, RowResult
from ipuverify._record.run import Run, model_name
from ipuverify._report.baseline_file import read_baseline

_VARIABLE = "IPUVERIFY_BASELINES"


def baselines_folder(given: Path | None = None, *, must_exist: bool = True) -> Path:
    """Only the default may be missing, or a mistyped name would read as "no baseline"."""
    named = given or os.environ.get(_VARIABLE)
    if named and must_exist and not os.path.isdir(named):
        raise UsageError(f"{'--baselines' if given else _VARIABLE} {named}: no such folder")
    return Path(named or "reports/baselines")


def baseline_path(folder: Path, machine: Machine, model: str | None) -> Path:
    """A checkpoint has baselines of its own, since its rows hold other data than the suites'."""
    words = ("emulated" if machine.stands_in else "", machine.target, machine.chip, model)
    return folder / f"{file_name('-'.join(filter(None, words)))}.json"


def _find(folder: Path, machine: Machine, model: str | None) -> Path | None:
    path = baseline_path(folder, machine, model)
    if path.exists():
        return path
    # A checkpoint's baseline may have been accepted under another spelling of its folder.
    for path in sorted(folder.glob("*.json")) if model else ():
        with contextlib.suppress(UsageError):
            stored = read_baseline(path)
            if (stored.machine, model_name(stored.model)) == (machine, model):
                return path
    return None


@dataclass
class Baseline:
    """`chosen` is whether the user named it, and so expects a comparison."""

    sources: list[str] = field(default_factory=list)
    model: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    rows: dict[RowKey, RowResult] = field(default_factory=dict)
    chosen: bool = False

    @classmethod
    def accepted(cls, folder: Path, run: Run) -> Self | None:
        """The baselines of whichever of the run's machines have one."""
        baseline = cls()
        for machine in run.machines:
            if path := _find(folder, machine, run.model):
                baseline._add(path)
        return baseline if baseline.sources else None

    @classmethod
    def read(cls, path: Path) -> Self:
        """From a run's folder or a baseline's file."""
        if path.suffix == ".json" and path.is_file():
            baseline = cls(chosen=True)
            baseline._add(path)
            return baseline
        run = Run.read(latest_records(path))
        source = f"{path} ({run.start.time:%Y-%m-%d}{'' if run.finished else ', unfinished'})"
        return cls([source], run.model, run.environment(), dict(run.rows), chosen=True)

    def _add(self, path: Path) -> None:
        stored = read_baseline(path)
        self.sources.append(f"{path} ({stored.time:%Y-%m-%d})")
        self.model = model_name(stored.model)
        self.environment |= stored.environment
        self.rows |= stored.results()
