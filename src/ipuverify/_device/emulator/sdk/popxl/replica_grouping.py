"""Partitions of the replicas into equal groups."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, Sequence

import popart

from ipuverify._device.emulator import warn_of_defect
from ipuverify._device.emulator.ops.collectives import Group

if TYPE_CHECKING:
    from .ir import Ir


def _members(assignment: Sequence[Any]) -> dict[Any, list[int]]:
    """The replicas of each group, the groups in order of first appearance."""
    groups: dict[Any, list[int]] = {}
    for replica, group in enumerate(assignment):
        groups.setdefault(group, []).append(replica)
    return groups


def _gaps(replicas: list[int]) -> list[int]:
    return [b - a for a, b in zip(replicas, replicas[1:])]


@functools.lru_cache(maxsize=None)
def _deal(count: int, stride: int, size: int) -> tuple[Any, ...]:
    """Each group starts at the first free replica. Sizes that do not fit leave None behind."""
    assignment: list[Any] = [None] * count
    for group in range(count // size):
        first = assignment.index(None)
        assignment[first : first + size * stride : stride] = [group] * size
    return tuple(assignment)


class ReplicaGrouping:
    _ir: Ir
    _stride: int | None
    _group_size: int
    _assignment: list[int]
    const_rg: ReplicaGrouping
    to_device_map: list[int] | None
    to_host_map: list[int] | None

    def __init__(self) -> None:
        raise RuntimeError("popxl.ReplicaGrouping cannot be constructed directly.")

    @classmethod
    def _create(cls, ir: Ir, stride: int | None, size: int, assignment: Any) -> ReplicaGrouping:
        self = object.__new__(cls)
        self._ir, self._stride, self._group_size = ir, stride, size
        self._assignment = list(assignment)
        self.const_rg, self.to_device_map, self.to_host_map = self, None, None
        return self

    @classmethod
    def _from_params(cls, ir: Ir, stride: int, size: int | None) -> ReplicaGrouping:
        count = ir.replication_factor
        size = count // stride if size is None else size
        if not 0 < stride <= count:
            raise ValueError(f"Stride must be greater than zero and at most {count}, not {stride}.")
        if count % stride:
            raise ValueError(f"Stride must be a factor of the {count} replicas, not {stride}.")
        if not 0 < size <= count:
            raise ValueError(
                f"Group size must be greater than zero and at most {count}, not {size}."
            )
        stride, size = int(stride) if size > 1 else 1, int(size)
        return cls._create(ir, stride, size, _deal(count, stride, size))

    @classmethod
    def _from_assignment(cls, ir: Ir, assignment: Sequence[int]) -> ReplicaGrouping:
        assignment = [int(group) for group in assignment]
        groups = _members(assignment)
        if len({len(replicas) for replicas in groups.values()}) != 1:
            raise ValueError(f"All groups should have the same size: {assignment}")
        if sorted(groups) != list(range(len(groups))):
            raise ValueError(f"The group numbers are not numbered consecutively: {assignment}")
        if list(groups) != sorted(groups):
            raise ValueError(f"The group numbers do not first appear in order: {assignment}")
        if len(assignment) != ir.replication_factor:
            raise ValueError(
                f"The length of `assignment` ({len(assignment)}) does not equal the number of "
                f"replicas ({ir.replication_factor})."
            )
        strides = {gap for replicas in groups.values() for gap in _gaps(replicas)}
        if not strides:
            warn_of_defect("an assignment of one replica a group is refused; use group_size=1")
            raise ValueError(f"No stride can be found for the groups of one in {assignment}")
        if len(strides) == 1:
            return ir.replica_grouping(strides.pop(), len(groups[0]))
        # The device sees a finer constant grouping: each group's runs at the shortest stride.
        stride, run = min(strides), len(groups[0])
        for replicas in groups.values():
            for position, gap in enumerate(_gaps(replicas), 1):
                run = math.gcd(run, position) if gap > stride else run
        self = cls._create(ir, None, len(groups[0]), assignment)
        self.const_rg = ir.replica_grouping(stride if run > 1 else 1, run)
        finer = self.const_rg.assignment
        self.to_device_map = [assignment[replicas[0]] for replicas in _members(finer).values()]
        self.to_host_map = [finer[replicas[0]] for replicas in groups.values()]
        return self

    @property
    def stride(self) -> int:
        if self._stride is None:
            raise NotImplementedError(
                f"{self} has a non-constant stride, so no collective takes it."
            )
        return self._stride

    @property
    def group_size(self) -> int:
        return self._group_size

    @property
    def num_groups(self) -> int:
        return len(self._assignment) // self._group_size

    @property
    def assignment(self) -> list[int]:
        return self._assignment

    @property
    def is_const(self) -> bool:
        return self._stride is not None

    def _group(self) -> Group:
        """The grouping as the device takes it. Only here is it checked that the groups fit."""
        if len(self._assignment) % (self.stride * self.group_size):
            raise ValueError(
                f"The number of replicas must be divisible by the product of the stride and the "
                f"group size: {self}"
            )
        return Group(self.stride, self.group_size)

    _pb_replica_grouping = property(_group)

    def _to_variable_settings(self, retrieval_mode: str | None = None) -> popart.VariableSettings:
        return popart.VariableSettings(self._group())

    def transpose(self) -> ReplicaGrouping:
        """The grouping that puts together the replicas with the same position in their groups."""
        if self._stride == 1:
            return self._ir.replica_grouping(self.group_size, self.num_groups)
        if self._stride is not None and self._stride * self.group_size == len(self._assignment):
            return self._ir.replica_grouping(1, self.num_groups)
        groups = _members(self._assignment)
        positions = [groups[group].index(r) for r, group in enumerate(self._assignment)]
        return self._ir.replica_grouping_from_assignments(positions)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReplicaGrouping):
            raise TypeError(f"Value must be of type popxl.ReplicaGrouping, not {type(other)}.")
        return self._ir is other._ir and self._assignment == other._assignment

    def __repr__(self) -> str:
        if not self.is_const:
            return f"ReplicaGrouping(assignment={self._assignment})"
        return (
            f"ReplicaGrouping(num_replicas={len(self._assignment)}, stride={self.stride}, "
            f"group_size={self.group_size}, num_groups={self.num_groups})"
        )
