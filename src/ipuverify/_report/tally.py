"""A run's exit status and its closing table."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ipuverify._errors import ExitStatus
from ipuverify._record.reader import STATUSES
from ipuverify._record.rows import RowResult, keep_largest
from ipuverify._record.run import Run
from ipuverify._words import count, percent, ranges

_COLUMNS, _RARE = STATUSES[:4], STATUSES[4:]
_MOST_LINES = 16


class Tally:
    def __init__(self, run: Run) -> None:
        self.run, self.counts = run, run.counts

    def status(self, *, failed: bool = False) -> ExitStatus:
        """`failed` is whether a test failed, which it can without a case doing so."""
        errors = [entry["message"] for _, entry in self.run.cases("error")]
        if any(message.startswith("UsageError") for message in errors) and not self.counts["fail"]:
            return ExitStatus.USAGE
        if failed or self.counts["fail"] or errors:
            return ExitStatus.MISMATCH
        if self.counts["lost"]:
            return ExitStatus.DEVICE
        judged = any(row.judged for row in self.run.rows.values())
        return ExitStatus.VERIFIED if judged else ExitStatus.NOTHING_COMPARED

    def table(self) -> list[str]:
        """A line for each op and target. Past a screenful, those with least to tell share one."""
        groups: dict[tuple[str, str], list[RowResult]] = defaultdict(list)
        for key, row in self.run.rows.items():
            groups[key.op, key.machine.name].append(row)
        if not groups:
            return []
        names = sorted(groups, key=lambda name: _interest(groups[name]), reverse=True)
        shown = {name: groups[name] for name in sorted(names[: _MOST_LINES + 1])}
        if len(names) > len(shown):
            del shown[names[_MOST_LINES]]
            rest = names[_MOST_LINES:]
            shown[f"{len(rest)} others", ""] = [row for name in rest for row in groups[name]]
        columns = [*_COLUMNS, *(name for name in _RARE if self.counts[name])]
        notes = sorted({name for row in self.run.rows.values() for name in row.notes})
        header = ["op", "target", *columns, "budget used", *(n.replace("_", " ") for n in notes)]
        rows = [[*name, *_cells(rows, columns, notes)] for name, rows in shown.items()]
        return [*table(header, rows, left=2), *self.coverage()]

    def totals(self) -> list[str]:
        lines = []
        lost = {
            case["test"]: case["message"].partition("\n")[0] for _, case in self.run.cases("lost")
        }
        if lost:
            lines.append("lost to the device or its worker, which says nothing about the numbers:")
            lines += [f"  {test}: {text}" for test, text in lost.items()]
        reasons = sorted(self.run.skipped_for().items(), key=lambda each: -len(each[1]))
        lines += [f"skipped in {count(len(tests), 'test')}: {why}" for why, tests in reasons[:3]]
        cases = sum(self.counts[name] for name in (*_COLUMNS, "known", "waived"))
        if self.status() == ExitStatus.NOTHING_COMPARED:
            lines.append("nothing was verified: no case gave a conclusive result")
        if cases:
            lines.append(
                f"{count(cases, 'case')}, {count(self.run.comparisons, 'comparison')}: "
                f"{self.counts['pass']:,} passed, {self.counts['fail']:,} failed, "
                f"{self.counts['inconclusive'] / cases:.1%} inconclusive, "
                f"{self.counts['overflow'] / cases:.1%} overflowed"
                + "".join(f", {n:,} {s}" for s in ("known", "waived") if (n := self.counts[s]))
            )
        return lines

    def coverage(self) -> list[str]:
        passed = [point for point in self.run.points if not point.failed]
        if not passed:
            return []
        groupings = {(point.replicas, point.stride, point.group_size) for point in passed}
        replicas, strides, sizes = (ranges(set(each)) for each in zip(*groupings, strict=True))
        factors = ranges({point.shard_over for point in passed if point.shard_over})
        return [
            f"groupings: {len(groupings)}, with replicas {replicas}, strides {strides}, "
            f"group sizes {sizes}",
            f"RTS sharding factors: {factors or 'none'}",
            f"dtypes: {', '.join(sorted({point.row.dtype for point in passed}))}",
        ]


def _interest(rows: list[RowResult]) -> tuple[bool, bool, bool, float]:
    return (
        any(row.failures for row in rows),
        any(row.counts["lost"] or row.counts["waived"] or not row.judged for row in rows),
        any(row.notes for row in rows),
        max(row.used or 0 for row in rows),
    )


def _cells(rows: list[RowResult], columns: Iterable[str], notes: Iterable[str]) -> list[str]:
    counts: Counter[str] = sum((row.counts for row in rows), Counter())
    used = max((row.used for row in rows if row.used is not None), default=None)
    largest: dict[str, float] = {}
    for row in rows:
        keep_largest(largest, row.notes, row.notes)
    return [
        *(str(counts[name] or "") for name in columns),
        percent(used),
        *(f"{largest[name]:.2g}" if name in largest else "" for name in notes),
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
