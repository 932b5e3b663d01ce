from __future__ import annotations

from typing import Any, Iterable

from popxl import ReplicaGrouping, gir

from .dot_tree import DotTree


class NamedReplicaGrouping(DotTree[ReplicaGrouping]):
    @classmethod
    def build_groups(cls, names: Iterable[str], value: ReplicaGrouping) -> NamedReplicaGrouping:
        return cls.from_dict(dict.fromkeys(names, value))


def fill_none_group(rg: ReplicaGrouping | None, none_value: Any) -> Any:
    return none_value if rg is None else rg


def is_cross_instance(replica_grouping: ReplicaGrouping) -> bool:
    return replica_grouping.group_size * replica_grouping.stride > gir().instance_replication_factor
