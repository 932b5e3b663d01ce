"""Heat maps of the budget that cases used. They are tables, so that each cell says its value."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ipuverify._record.entries import CaseStatus
from ipuverify._record.rows import Machine, RowKey
from ipuverify._record.run import Point, Run

_MOST_ROWS, _MOST_COLUMNS = 400, 64


@dataclass
class Cell:
    """`used` is the largest share of its budget that a passing case used."""

    cases: int = 0
    failures: int = 0
    used: float | None = None
    regressed: bool = False

    def add(self, cases: int, failures: int, used: float | None) -> None:
        self.cases += cases
        self.failures += failures
        if used is not None:
            self.used = max(used, self.used or 0)


class Band(NamedTuple):
    """Powers of two, which hardware runs, stand alone. The sizes between two share a cell."""

    least: int
    most: int

    @classmethod
    def of(cls, size: int | None) -> "Band":
        size = max(1, size or 1)
        below = 1 << size.bit_length() - 1
        return cls(size, size) if size == below else cls(below + 1, 2 * below - 1)

    def __str__(self) -> str:
        return "-".join(map(str, sorted(set(self))))


# A row and a column of a map.
Place = tuple[str | Band, str | Band]


class HeatMap(NamedTuple):
    title: str
    corner: str
    rows: list[str | Band]
    columns: list[str | Band]
    cells: dict[Place, Cell]


def heat_maps(run: Run, machine: Machine, regressed: Container[RowKey]) -> list[HeatMap]:
    """Those that have something to show. A row that only pins a known finding has not."""
    by_op: dict[Place, Cell] = {}
    for key, row in run.rows.items():
        pinned = row.count(CaseStatus.KNOWN, CaseStatus.FIXED)
        only_pinned = 0 < pinned >= row.counts[CaseStatus.PASS] and not row.failures
        if key.machine == machine and not only_pinned:
            cell = by_op.setdefault((f"{key.op} ({key.frontend})", key.precision), Cell())
            cell.add(row.counts.total(), row.failures, row.used)
            cell.regressed = key in regressed
    points = [point for point in run.points if point.row.machine == machine]
    sharded = (point for point in points if point.shard_over)
    by_grouping = _cells(points, lambda point: (Band.of(point.group_size), Band.of(point.stride)))
    by_factor = _cells(sharded, lambda point: (Band.of(point.shard_over), point.row.precision))
    maps = (
        ("By op and dtype", "op", by_op),
        ("By group size (down) and stride (across)", "", by_grouping),
        ("By RTS sharding factor", "factor", by_factor),
    )
    return [_heat_map(title, corner, cells) for title, corner, cells in maps if cells]


def _cells(points: Iterable[Point], place: Callable[[Point], Place]) -> dict[Place, Cell]:
    cells: dict[Place, Cell] = {}
    for point in points:
        used = None if point.failed else point.used
        cells.setdefault(place(point), Cell()).add(1, point.failed, used)
    return cells


def _heat_map(title: str, corner: str, cells: dict[Place, Cell]) -> HeatMap:
    rows, columns = (sorted(set(axis)) for axis in zip(*cells, strict=True))
    if len(rows) > _MOST_ROWS or len(columns) > _MOST_COLUMNS:
        title += f" (the first {_MOST_ROWS} rows and {_MOST_COLUMNS} columns)"
    return HeatMap(title, corner, rows[:_MOST_ROWS], columns[:_MOST_COLUMNS], cells)
