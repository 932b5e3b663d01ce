"""Counts a run as it goes, for its exit status and its closing table."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ipuverify._errors import Status

_COLUMNS = ("pass", "fail", "inconclusive", "overflow")
_RARE = ("error", "lost", "skipped", "known", "waived", "fixed")


class Tally:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.comparisons = 0
        self.bad_usage = False
        self.engines: dict[str, str] = {}
        self.lost: dict[str, str] = {}
        self._by_op: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._used: dict[tuple[str, str], float] = {}
        self._covered: dict[str, set[Any]] = defaultdict(set)

    def add(self, entry: dict[str, Any]) -> None:
        if entry["type"] == "target":
            no_ipu = "; emulated, no IPU was used" if entry["emulated"] else ""
            self.engines[entry["target"]] = entry["engine"] + no_ipu
        if entry["type"] != "case":
            return
        key, status = (entry["op"], entry["target"]), entry["status"]
        self.counts[status] += 1
        self._by_op[key][status] += 1
        self.comparisons += entry.get("comparisons", 0)
        self.bad_usage |= status == "error" and entry["message"].startswith("UsageError")
        if status == "lost":
            self.lost[entry["test"]] = entry["message"].splitlines()[0]
        if status == "pass":
            self._used[key] = max(self._used.get(key, 0), entry["figures"]["used"])
            for name in ("dtype", "replicas", "stride", "group_size", "shard_over"):
                self._covered[name].add(entry[name])
            self._covered["grouping"].add((entry["replicas"], entry["stride"], entry["group_size"]))

    def status(self, *, failed: bool = False) -> Status:
        """`failed` is whether a test failed, which it can without a case doing so."""
        if self.bad_usage and not self.counts["fail"]:
            return Status.USAGE
        if failed or self.counts["fail"] or self.counts["error"]:
            return Status.MISMATCH
        if self.lost:
            return Status.DEVICE
        judged = sum(self.counts[name] for name in ("pass", "known", "waived", "fixed"))
        return Status.VERIFIED if judged else Status.NOTHING_COMPARED

    def lines(self) -> list[str]:
        columns = [*_COLUMNS, *(name for name in _RARE if self.counts[name])]
        rows = [
            [*key, *(str(counts[name] or "") for name in columns), _percent(self._used.get(key))]
            for key, counts in sorted(self._by_op.items())
        ]
        lines = table(["op", "target", *columns, "budget used"], rows, left=2) if rows else []
        return [*lines, *self._coverage(), *self.totals()]

    def totals(self) -> list[str]:
        lines = [f"{target}: {engine}" for target, engine in self.engines.items()]
        if self.lost:
            lines.append("lost to the device or its worker, which says nothing about the numbers:")
            lines += [f"  {test}: {reason}" for test, reason in self.lost.items()]
        cases = sum(self.counts[name] for name in _COLUMNS)
        if self.status() == Status.NOTHING_COMPARED:
            lines.append("nothing was verified: no case gave a conclusive result")
        if cases:
            lines.append(
                f"{cases:,} cases, {self.comparisons:,} comparisons: {self.counts['pass']:,} "
                f"passed, {self.counts['fail']:,} failed, "
                f"{self.counts['inconclusive'] / cases:.1%} inconclusive, "
                f"{self.counts['overflow'] / cases:.1%} overflowed"
            )
        return lines

    def _coverage(self) -> list[str]:
        covered = self._covered
        if not covered:
            return []
        return [
            f"groupings: {len(covered['grouping'])}, with replicas {_ranges(covered['replicas'])}, "
            f"strides {_ranges(covered['stride'])}, group sizes {_ranges(covered['group_size'])}",
            f"RTS sharding factors: {_ranges(covered['shard_over'] - {None}) or 'none'}",
            f"dtypes: {', '.join(sorted(covered['dtype']))}",
        ]


def table(header: Sequence[str], rows: Sequence[Sequence[str]], *, left: int = 1) -> list[str]:
    """Aligned text. The first `left` columns hold words and the rest numbers."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in (header, *rows)
    ]


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _ranges(numbers: Iterable[int]) -> str:
    """1, 2, 3, 8 as "1-3 8"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return " ".join("-".join(map(str, run)) for run in runs)
