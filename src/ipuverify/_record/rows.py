"""A row of the report, and what its cases add up to."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ipuverify._record.reader import Entry
from ipuverify._record.samples import Sample, sample_of
from ipuverify._targets import SDK_TARGETS

ERRORS = ("max_abs", "max_rel", "max_ulp", "rtol", "atol", "used")
# The statuses that say something about a row's numbers.
JUDGED = ("pass", "fail", "error", "known", "waived", "fixed")


class Machine(NamedTuple):
    """What really ran. Rows of different machines are never compared."""

    target: str
    chip: str = ""
    emulated: bool = False

    @property
    def name(self) -> str:
        stands_in = self.emulated and self.target in SDK_TARGETS
        details = ", ".join(filter(None, ("emulated" * stands_in, self.chip)))
        return f"{self.target} ({details})" if details else self.target

    @property
    def hardware(self) -> bool:
        return self.target == "ipu_hw" and not self.emulated


class RowKey(NamedTuple):
    op: str
    frontend: str
    dtype: str
    partials: str
    machine: Machine

    @property
    def precision(self) -> str:
        return f"{self.dtype}, half partials" if self.partials == "float16" else self.dtype

    @property
    def id(self) -> str:
        """As in the names of tests, so that `-k` takes it."""
        partials = "-half_partials" * (self.partials == "float16")
        return f"{self.op}-{self.frontend}-{self.dtype}{partials}-{self.machine.target}"

    @property
    def name(self) -> str:
        return self.id.removesuffix(self.machine.target) + self.machine.name


class Extremes:
    """The largest errors of some passing cases, and the sizes that they were measured on."""

    def __init__(self) -> None:
        self.cases = 0
        self.largest: dict[str, float] = {}
        self.sizes: dict[str, set[Any]] = defaultdict(set)

    def add(self, entry: Entry) -> None:
        self.cases += 1
        keep_largest(self.largest, entry["figures"], ERRORS)
        for name, value in entry["params"].items():
            self.sizes[name].add(str(value) if isinstance(value, list | dict) else value)


@dataclass
class RowResult:
    """`extremes` is by distribution, and has all of them together under "all"."""

    counts: Counter[str] = field(default_factory=Counter)
    limits: dict[str, Any] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    extremes: dict[str, Extremes] = field(default_factory=lambda: defaultdict(Extremes))
    notes: dict[str, float] = field(default_factory=dict)

    def add(self, entry: Entry) -> None:
        self.counts[entry["status"]] += 1
        notes = entry.get("notes") or {}
        keep_largest(self.notes, notes, notes)
        if entry["status"] == "pass":
            self.extremes["all"].add(entry)
            self.extremes[entry["distribution"]].add(entry)
            if entry["figures"].get("rms") is not None:
                self.samples.append(sample_of(entry))

    @property
    def failures(self) -> int:
        return self.counts["fail"] + self.counts["error"]

    @property
    def judged(self) -> int:
        return sum(self.counts[status] for status in JUDGED)

    @property
    def used(self) -> float | None:
        """The largest share of its budget that a passing case used."""
        return self.extremes["all"].largest.get("used") if self.extremes else None


def keep_largest(
    largest: dict[str, float], values: Mapping[str, Any], names: Iterable[str]
) -> None:
    for name in names:
        value = values.get(name)
        if value is not None and (name not in largest or value > largest[name]):
            largest[name] = value
