"""What a run is compared with: an accepted baseline for each target and chip, or another run."""

import json
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ipuverify._errors import UsageError
from ipuverify._record.files import file_name
from ipuverify._record.history import latest_records
from ipuverify._record.reader import check_limits
from ipuverify._record.rows import Machine, RowKey, RowResult
from ipuverify._record.run import Run
from ipuverify._record.samples import pack, unpack
from ipuverify._targets import SDK_TARGETS

FORMAT = 1


def baselines_folder(given: Path | None = None) -> Path:
    return given or Path(os.environ.get("IPUVERIFY_BASELINES") or "reports/baselines")


def baseline_path(folder: Path, machine: Machine, model: str | None) -> Path:
    """A checkpoint has baselines of its own, since its rows hold other data than the suites'."""
    emulated = "emulated" * (machine.emulated and machine.target in SDK_TARGETS)
    name = "-".join(filter(None, (emulated, machine.target, machine.chip, model)))
    return folder / f"{file_name(name)}.json"


@dataclass
class Baseline:
    """Of each row it has only the counts, limits and samples."""

    sources: list[str] = field(default_factory=list)
    model: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    rows: dict[RowKey, RowResult] = field(default_factory=dict)

    @classmethod
    def accepted(cls, folder: Path, run: Run) -> Self | None:
        """The baselines of whichever of the run's machines have one."""
        paths = [baseline_path(folder, machine, run.model) for machine in run.machines]
        found = [path for path in paths if path.exists()]
        return cls._load(found) if found else None

    @classmethod
    def read(cls, path: Path) -> Self:
        """From a run's folder or a baseline's file."""
        if path.suffix == ".json" and path.is_file():
            return cls._load([path])
        run = Run.read(latest_records(path))
        source = f"{path} ({run.start['time'][:10]}{'' if run.finished else ', unfinished'})"
        return cls([source], run.model, run.environment(), dict(run.rows))

    @classmethod
    def _load(cls, paths: list[Path]) -> Self:
        baseline = cls()
        for path in paths:
            try:
                baseline._add(path, json.loads(path.read_bytes()))
            except UsageError:
                raise
            except OSError as error:
                raise UsageError(f"cannot read {path}: {error.strerror}") from None
            except (
                ValueError,
                KeyError,
                TypeError,
                AttributeError,
                ArithmeticError,
                RecursionError,
            ) as error:
                line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
                raise UsageError(f"{path}{line}: damaged baseline; accept a run again") from None
        return baseline

    def _add(self, path: Path, stored: dict[str, Any]) -> None:
        if stored["format"] > FORMAT:
            raise UsageError(
                f"{path} has format {stored['format']}, and this ipuverify reads up to {FORMAT}; "
                "upgrade it"
            )
        machine = Machine(str(stored["target"]), str(stored["chip"]), bool(stored["emulated"]))
        self.sources.append(f"{path} ({stored['time'][:10]})")
        self.model = stored["model"]
        self.environment |= stored["environment"]
        for row in stored["rows"]:
            key = RowKey._make((*(str(row[name]) for name in RowKey._fields[:4]), machine))
            counts = Counter({status: int(count) for status, count in row["counts"].items()})
            self.rows[key] = RowResult(counts, check_limits(row["limits"]), unpack(row["samples"]))


def baseline_text(run: Run, machine: Machine) -> str:
    """JSON with a row to a line, so that a diff shows which rows were accepted anew."""
    environment = run.environment(machine)
    environment.pop("host", None)
    head = {"format": FORMAT, **machine._asdict(), "model": run.model, "time": run.start["time"]}
    rows = [
        dict(zip(RowKey._fields[:4], key, strict=False))
        | {"counts": row.counts, "limits": row.limits, "samples": pack(row.samples)}
        for key, row in sorted(run.rows.items())
        if key.machine == machine and row.judged
    ]
    lines = ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows)
    return f'{json.dumps(head | {"environment": environment})[:-1]}, "rows": [\n{lines}\n]}}\n'
