"""An accepted baseline as it is stored. docs/records.md describes the format."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ipuverify._errors import UsageError
from ipuverify._record.entries import (
    FIRST_BUDGETS,
    LARGEST_FIGURE,
    CaseStatus,
    Count,
    Moment,
    StoredLimits,
)
from ipuverify._record.rows import Machine, RowKey, RowResult
from ipuverify._record.run import Run
from ipuverify._record.samples import Sample

FORMAT = 1

_Elements = Annotated[int, Meta(ge=1, le=2**63 - 1)]
_Rms = Annotated[float, Meta(ge=0, le=LARGEST_FIGURE)]


class _Samples(Struct):
    """The names of some parameters, and then each `Sample` with only their values."""

    params: tuple[str, ...]
    cases: list[tuple[list[Any], str, str, int, _Elements, bool, _Rms]]

    def __post_init__(self) -> None:
        if any(len(case[0]) != len(self.params) for case in self.cases):
            raise ValueError("a case has not one value for each parameter")


class _Row(Struct):
    op: str
    frontend: str
    dtype: str
    partials: str
    counts: dict[CaseStatus, Count]
    limits: StoredLimits
    samples: list[_Samples]
    budgets: int = FIRST_BUDGETS
    excused: Count = 0


class _Version(Struct):
    format: int


class BaselineFile(_Version):
    target: str
    chip: str
    emulated: bool
    model: str | None
    time: Moment
    environment: dict[str, str]
    rows: list[_Row]

    @property
    def machine(self) -> Machine:
        return Machine(self.target, self.chip, self.emulated)

    def results(self) -> dict[RowKey, RowResult]:
        """Of each row, only what was stored."""
        return {
            RowKey(row.op, row.frontend, row.dtype, row.partials, self.machine): RowResult(
                Counter(row.counts),
                row.limits,
                _unpacked(row.samples),
                row.budgets,
                excused=row.excused,
            )
            for row in self.rows
        }


def read_baseline(path: Path) -> BaselineFile:
    try:
        plain = json.loads(path.read_bytes())
        version = msgspec.convert(plain, _Version).format
        if version <= FORMAT:
            return msgspec.convert(plain, BaselineFile)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise UsageError(f"{path}{line}: damaged baseline; accept a run again") from None
    raise UsageError(
        f"{path} has format {version}, and this ipuverify reads up to {FORMAT}; upgrade it"
    )


def baseline_text(run: Run, machine: Machine) -> str:
    """JSON with a row to a line, so that a diff shows which rows were accepted anew."""
    environment = run.environment(machine)
    environment.pop("host", None)
    rows = [
        _Row(*key[:4], row.counts, row.limits, _packed(row.samples), row.budgets, row.excused)
        for key, row in sorted(run.rows.items())
        if key.machine == machine and row.judged
    ]
    file = BaselineFile(FORMAT, *machine, run.model, run.start.time, environment, rows)
    head = msgspec.to_builtins(file)
    lines = ",\n".join(json.dumps(row, separators=(",", ":")) for row in head.pop("rows"))
    return f'{json.dumps(head)[:-1]}, "rows": [\n{lines}\n]}}\n'


def _packed(samples: Iterable[Sample]) -> list[_Samples]:
    groups: dict[tuple[str, ...], _Samples] = {}
    for sample in {sample.case: sample for sample in samples}.values():
        names = tuple(sample.params)
        group = groups.setdefault(names, _Samples(names, []))
        group.cases.append((list(sample.params.values()), *sample[1:]))
    return list(groups.values())


def _unpacked(groups: Iterable[_Samples]) -> list[Sample]:
    return [
        Sample(dict(zip(group.params, case[0], strict=True)), *case[1:])
        for group in groups
        for case in group.cases
    ]
