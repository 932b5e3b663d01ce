"""Heat maps of the budget that cases used. They are tables, so that each cell says its value."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ipuverify._reporting.rows import Machine
from ipuverify._reporting.run import Point, Run

_MOST_ROWS, _MOST_COLUMNS = 400, 64


@dataclass
class Cell:
    """`used` is the largest share of its budget that a passing case used."""

    cases: int = 0
    failures: int = 0
    used: float | None = None

    def add(self, cases: int, failures: int, used: float | None) -> None:
        self.cases += cases
        self.failures += failures
        if used is not None:
            self.used = max(used, self.used or 0)


class HeatMap(NamedTuple):
    title: str
    corner: str
    rows: list[Any]
    columns: list[Any]
    cells: dict[tuple[Any, Any], Cell]


def heat_maps(run: Run, machine: Machine) -> list[HeatMap]:
    """Those that have something to show."""
    by_op: dict[tuple[Any, Any], Cell] = {}
    for key, row in run.rows.items():
        if key.machine == machine:
            cell = by_op.setdefault((f"{key.op} ({key.frontend})", key.precision), Cell())
            cell.add(row.counts.total(), row.failures, row.used)
    points = [point for point in run.points if point.row.machine == machine]
    sharded = (point for point in points if point.shard_over)
    by_grouping = _cells(points, lambda point: (point.group_size, point.stride))
    by_factor = _cells(sharded, lambda point: (point.shard_over, point.row.precision))
    maps = (
        ("By op and dtype", "op", by_op),
        ("By grouping", "group size ↓ stride →", by_grouping),
        ("By RTS sharding factor", "factor", by_factor),
    )
    return [_heat_map(title, corner, cells) for title, corner, cells in maps if cells]


def _cells(
    points: Iterable[Point], place: Callable[[Point], tuple[Any, Any]]
) -> dict[tuple[Any, Any], Cell]:
    cells: dict[tuple[Any, Any], Cell] = {}
    for point in points:
        used = None if point.failed else point.used
        cells.setdefault(place(point), Cell()).add(1, point.failed, used)
    return cells


def _heat_map(title: str, corner: str, cells: dict[tuple[Any, Any], Cell]) -> HeatMap:
    rows, columns = (sorted(set(axis)) for axis in zip(*cells, strict=True))
    if len(rows) > _MOST_ROWS or len(columns) > _MOST_COLUMNS:
        title += f" (the first {_MOST_ROWS} rows and {_MOST_COLUMNS} columns)"
    return HeatMap(title, corner, rows[:_MOST_ROWS], columns[:_MOST_COLUMNS], cells)
