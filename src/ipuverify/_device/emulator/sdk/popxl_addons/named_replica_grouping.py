from __future__ import annotations

import json
import os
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


def get_instance_replica_grouping(
    replica_grouping: ReplicaGrouping | None = None,
) -> ReplicaGrouping:
    """The emulator runs one instance, which holds every group whole."""
    return (replica_grouping or gir().replica_grouping()).const_rg


def get_ild_size_from_popdist() -> int:
    """The number of IPUs that share a link domain."""
    options = json.loads(os.environ.get("POPLAR_TARGET_OPTIONS", "{}"))
    return int(options.get("ipuLinkDomainSize", min(gir().replication_factor, 64)))


def is_cross_ild(replica_grouping: ReplicaGrouping) -> bool:
    return replica_grouping.group_size * replica_grouping.stride > get_ild_size_from_popdist()


def get_ild_replica_grouping(replica_grouping: ReplicaGrouping | None = None) -> ReplicaGrouping:
    """The groups, cut where they leave a link domain."""
    group, size = replica_grouping or gir().replica_grouping(), get_ild_size_from_popdist()
    if group.stride > size:
        raise ValueError(f"A stride of {group.stride} does not fit a link domain of {size}")
    return gir().replica_grouping(group.stride, min(group.group_size, size // group.stride))
