"""Finds records and reads their lines, checking each against the format."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from ipuverify._errors import UsageError

Entry = dict[str, Any]

FORMAT = 1
RECORD = "run.jsonl"
LONGEST_LINE = 2**24
STATUSES = (
    *("pass", "fail", "inconclusive", "overflow", "error"),
    *("lost", "skipped", "known", "waived", "fixed"),
)
FIGURES = (
    *("used", "rms", "max_abs", "max_rel", "max_ulp", "rel_rms"),
    *("rtol", "atol", "reduction", "elements", "headroom"),
)

_TEXT, _WHOLE, _TABLE = (str, type(None)), (int, type(None)), (dict, type(None))
_NUMBER = (int, float, type(None))
_ROW = dict.fromkeys(("op", "frontend", "dtype", "partials", "target"), str)
_FIELDS: dict[str, dict[str, Any]] = {
    "start": {"run": str, "time": str, "environment": dict, "tests": _WHOLE, "model": _TEXT},
    "plan": {"tests": list},
    "target": {"target": str, "engine": str, "emulated": bool, "chip": _TEXT, "versions": dict},
    "row": _ROW | {"limits": dict},
    "case": {
        **_ROW,
        **dict.fromkeys(("test", "id", "status", "distribution", "rounding"), str),
        **dict.fromkeys(("seed", "replicas", "stride", "group_size"), int),
        **dict.fromkeys(("message", "reason", "rerun", "replay", "part"), _TEXT),
        **dict.fromkeys(("shard_over", "layer", "comparisons"), _WHOLE),
        **dict.fromkeys(("figures", "notes"), _TABLE),
        "params": dict,
        "diagnosis": (list, type(None)),
    },
    "test": {"test": str, "outcome": str, "seconds": (int, float), "message": _TEXT},
    "warning": {"message": str},
    "end": {"status": int, "complete": bool},
}


def find_records(paths: Iterable[Path]) -> list[Path]:
    """Each path is a record, a run's folder, or a folder with runs somewhere below it."""
    records = []
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path}: no such folder")
        own = path if path.is_file() else path / RECORD
        found = [own] if own.exists() else sorted(path.rglob(RECORD))
        if not found:
            raise UsageError(f"{path} holds no {RECORD}, so it is not a run's folder")
        records += found
    return records


def read_entries(path: Path) -> Iterator[Entry]:
    """A last line that a killed run left half written is passed over."""
    started = ended = False
    try:
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), b""), 1):
                if not line.strip():
                    continue
                try:
                    entry = _parse(line)
                    if ended or started == (entry["type"] == "start"):
                        raise ValueError("a record has one start, first, and one end, last")
                except _Newer as error:
                    raise UsageError(f"{path}, line {number}: {error}") from None
                except ValueError as error:
                    cut_short = not line.endswith(b"\n") and len(line) < LONGEST_LINE
                    if cut_short and started and not ended:
                        return
                    raise UsageError(f"{path}, line {number}: damaged record: {error}") from None
                started, ended = True, entry["type"] == "end"
                yield entry
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if not started:
        raise UsageError(f"{path}, line 1: damaged record: it is empty")


def read_totals(path: Path) -> Entry | None:
    """The totals in a record's last line, unless what comes before them has changed in size."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - 2**20))
        line = file.read().removesuffix(b"\n").rpartition(b"\n")[2]
    try:
        totals = _parse(line)["totals"]
        return totals if totals["bytes"] + len(line) + 1 == size else None
    except (ValueError, KeyError, TypeError):
        return None


class _Newer(ValueError):
    """The record is sound, but this version cannot read it."""


def _parse(line: bytes) -> Entry:
    if len(line) >= LONGEST_LINE:
        raise ValueError(f"the line is longer than {LONGEST_LINE >> 20} MB")
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("the line is not JSON") from None
    if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
        raise ValueError("the line is not an object with a `type`")
    if entry["type"] == "start":
        _require(entry, {"format": int})
        if entry["format"] > FORMAT:
            raise _Newer(
                f"the record has format {entry['format']}, and this ipuverify reads up to "
                f"{FORMAT}; upgrade it"
            )
    _require(entry, _FIELDS.get(entry["type"], {}))
    if entry["type"] == "start" and datetime.fromisoformat(entry["time"]).tzinfo is None:
        raise ValueError("`time` has no time zone")
    if entry["type"] == "plan" and not all(isinstance(name, str) for name in entry["tests"]):
        raise ValueError("`tests` is not a list of names")
    if entry["type"] == "row":
        check_limits(entry["limits"])
    if entry["type"] == "case":
        _check_case(entry)
    return entry


def check_limits(limits: dict[str, Any]) -> dict[str, float | None]:
    for name, limit in limits.items():
        if not isinstance(limit, _NUMBER) or not abs(limit or 0) <= sys.float_info.max:
            raise ValueError(f"the limit `{name[:40]}` is not a number")
    return limits


def _require(entry: Entry, fields: Mapping[str, Any]) -> None:
    for name, kind in fields.items():
        if not isinstance(entry.get(name), kind):
            problem = "has the wrong type" if name in entry else "is missing"
            raise ValueError(f"`{name}` {problem}")


def _check_case(entry: Entry) -> None:
    if entry["status"] not in STATUSES:
        raise ValueError(f"`status` is {entry['status'][:40]!r}")
    if entry["status"] == "pass":
        _require(entry, {"figures": dict})
    for table, names in (("figures", FIGURES), ("notes", entry.get("notes") or ())):
        values = entry.get(table) or {}
        for name in names:
            value = values.get(name)
            if not isinstance(value, _NUMBER) or (table == "figures" and isinstance(value, bool)):
                raise ValueError(f"`{name}` is not a number")
            if value is not None and not -1e300 < value < 1e300:
                values[name] = None
            elif table == "figures" and value is not None and value < 0:
                raise ValueError(f"`{name}` is negative")
