"""One run in memory, gathered entry by entry as it is written or read."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

from ipuverify._plugin.options import OUT_OF_TIME
from ipuverify._record.reader import STATUSES, Entry, read_entries
from ipuverify._record.rows import Machine, RowKey, RowResult
from ipuverify._record.samples import level
from ipuverify._words import count


@dataclass
class Segment:
    """One record. A run that was split over several jobs has several."""

    folder: Path
    start: Entry
    plan: list[str] = field(default_factory=list)
    end: Entry | None = None

    @property
    def finished(self) -> bool:
        return self.end is not None and self.end["complete"]


class Point(NamedTuple):
    """What the plots need of a case that passed or failed."""

    row: RowKey
    failed: bool
    replicas: int
    stride: int
    group_size: int
    shard_over: int | None
    used: float | None
    rel_rms: float | None
    reduction: int | None


class Run:
    def __init__(self) -> None:
        self.parts: list[Segment] = []
        self.engines: dict[Machine, Entry] = {}
        self.rows: dict[RowKey, RowResult] = defaultdict(RowResult)
        self.counts = Counter(dict.fromkeys(STATUSES, 0))
        self.comparisons = 0
        self.points: list[Point] = []
        self.tests: list[Entry] = []
        self.warnings: list[str] = []
        # The cases that did not pass, and the cases of a checkpoint.
        self.unusual: list[tuple[RowKey, Entry]] = []
        self.layers: list[tuple[RowKey, Entry]] = []
        self._machines: dict[str, Machine] = {}

    @classmethod
    def read(cls, records: Iterable[Path]) -> Self:
        run = cls()
        for record in records:
            for entry in read_entries(record):
                run.add(entry, record.parent)
        return run

    def add(self, entry: Entry, folder: Path) -> None:
        match entry["type"]:
            case "case":
                self._add_case(entry, folder)
            case "start":
                self.parts.append(Segment(folder, entry))
                self._machines.clear()
            case "plan":
                self.parts[-1].plan = entry["tests"]
            case "target":
                machine = Machine(entry["target"], entry.get("chip") or "", entry["emulated"])
                self._machines[machine.target], self.engines[machine] = machine, entry
            case "row":
                self.rows[self._key(entry)].limits = entry["limits"]
            case "test":
                self.tests.append(entry)
            case "warning" if entry["message"] not in self.warnings:
                self.warnings.append(entry["message"])
            case "end":
                self.parts[-1].end = entry

    def _key(self, entry: Entry) -> RowKey:
        # Without a target entry to say otherwise, nothing counts as hardware.
        machine = self._machines.get(entry["target"]) or Machine(entry["target"], emulated=True)
        return RowKey(entry["op"], entry["frontend"], entry["dtype"], entry["partials"], machine)

    def _add_case(self, entry: Entry, folder: Path) -> None:
        key, status, figures = self._key(entry), entry["status"], entry.get("figures") or {}
        self.rows[key].add(entry)
        self.counts[status] += 1
        self.comparisons += entry.get("comparisons") or 0
        if status in ("pass", "fail"):
            place = map(entry.get, ("replicas", "stride", "group_size", "shard_over"))
            errors = map(figures.get, ("used", "rel_rms", "reduction"))
            self.points.append(Point._make((key, status == "fail", *place, *errors)))
        if status != "pass":
            replay = {"replay": str(folder / entry["replay"])} if entry.get("replay") else {}
            self.unusual.append((key, entry | replay))
        if entry.get("part"):
            self.layers.append((key, entry))

    @property
    def start(self) -> Entry:
        return self.parts[-1].start

    @property
    def model(self) -> str | None:
        """The checkpoint, for a run of `ipuverify model`."""
        return self.start.get("model")

    @property
    def started(self) -> str:
        time = datetime.fromisoformat(self.parts[0].start["time"]).astimezone(UTC)
        return f"{time:%Y-%m-%d %H:%M} UTC"

    @property
    def description(self) -> str:
        starts = [part.start for part in self.parts]
        profiles = dict.fromkeys(f"{start.get('profile')} profile" for start in starts)
        seeds = dict.fromkeys(f"seed {start.get('seed')}" for start in starts)
        what = [self.model] if self.model else profiles
        parts = [f"in {len(starts)} parts"] * (len(starts) > 1)
        return ", ".join([self.started, *what, *seeds, count(len(self.rows), "row"), *parts])

    @property
    def finished(self) -> bool:
        return all(part.finished for part in self.parts)

    @property
    def machines(self) -> list[Machine]:
        return sorted({key.machine for key in self.rows})

    def cases(self, *statuses: str) -> list[tuple[RowKey, Entry]]:
        return [(key, entry) for key, entry in self.unusual if entry["status"] in statuses]

    def skipped_for(self) -> dict[str, set[str]]:
        """For each reason, the tests that it kept from running some or all of their cases."""
        told = {entry["test"] for _, entry in self.unusual}
        tests = [t for t in self.tests if t["outcome"] == "skipped" and t["test"] not in told]
        reasons = defaultdict(set)
        for entry in (*tests, *(entry for _, entry in self.cases("skipped"))):
            reasons[(entry.get("message") or "").partition("\n")[0]].add(entry["test"])
        return dict(reasons)

    @property
    def out_of_time(self) -> int:
        """How many tests `--max-minutes` cut short or left out."""
        return len(self.skipped_for().get(OUT_OF_TIME, ()))

    def failures(self) -> list[Entry]:
        """The failing cases, and the tests that failed without one."""
        cases = [entry for _, entry in self.cases("fail", "error")]
        explained = {entry["test"] for entry in cases}
        tests = [test for test in self.tests if test["outcome"] == "failed"]
        return cases + [test for test in tests if test["test"] not in explained]

    def environment(self, machine: Machine | None = None) -> dict[str, str]:
        """The host's software and the targets'. Where parts differ, all their values."""
        values: dict[str, list[Any]] = defaultdict(list)
        for part in self.parts:
            for name, value in part.start["environment"].items():
                values[name].append(value)
        for each, entry in self.engines.items():
            if machine in (None, each):
                for name, value in {"engine": entry["engine"], **entry["versions"]}.items():
                    values[f"{each.name}: {name}"].append(value)
        return {
            name: ", ".join(dict.fromkeys("none" if one is None else str(one) for one in found))
            for name, found in values.items()
        }

    def totals(self) -> Entry:
        """What history needs of a run, small enough for its record's last line."""
        rows = [[*key[:4], *key.machine, *level(row.samples)] for key, row in self.rows.items()]
        return {
            "cases": self.counts.total(),
            "failures": len(self.failures()),
            "finished": self.finished,
            "environment": self.environment(),
            "rows": rows,
        }
