"""Gathering and reducing replica-sharded tensors. Nothing here pads a size that does not divide."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import popxl
from popxl import ReplicaGrouping, Tensor, ops

from .graph import GraphWithNamedArgs
from .named_replica_grouping import NamedReplicaGrouping
from .named_tensors import NamedTensors
from .ops import replicated_strided_collectives as strided


def _tiles(use_io_tiles: bool) -> Any:
    return popxl.io_tiles() if use_io_tiles else contextlib.nullcontext()


def _divides(group: ReplicaGrouping, t: Tensor) -> bool:
    return group.group_size > 1 and t.nelms % group.group_size == 0


def _graph_over(
    title: str, tensors: NamedTensors, function: Callable[[str, Tensor], Tensor]
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph that applies `function` to each tensor, and the names of its outputs.

    Programs also pass variable factories as `tensors`.
    """
    inputs = {}
    with popxl.gir().create_empty_graph(title) as graph, popxl.in_sequence(False):
        for name, t in zip(*tensors.unpack()):
            inputs[name] = popxl.graph_input(t.shape, t.dtype, t.name, meta_shape=t.meta_shape)
            popxl.graph_output(function(name, inputs[name]))
    return GraphWithNamedArgs(graph, NamedTensors.from_dict(inputs)), list(inputs)


def replica_sharded_spec(t: Tensor, shard_over: ReplicaGrouping) -> popxl.TensorSpec:
    if t.meta_shape or not _divides(shard_over, t):
        return t.spec
    return popxl.TensorSpec((t.nelms // shard_over.group_size,), t.dtype, t.shape)


def gather_replica_sharded_tensor(
    t: Tensor, use_io_tiles: bool = False, replica_group: ReplicaGrouping | None = None
) -> Tensor:
    """A tensor that is not a shard passes through."""
    with _tiles(use_io_tiles):
        whole = strided.replicated_all_gather_strided(t, replica_group) if t.meta_shape else t
    return ops.io_tile_copy(whole) if use_io_tiles else whole


def all_gather_replica_sharded_graph(
    tensors: NamedTensors,
    use_io_tiles: bool = False,
    replica_groups: NamedReplicaGrouping | None = None,
) -> tuple[GraphWithNamedArgs, list[str]]:
    def gather(name: str, t: Tensor) -> Tensor:
        group = replica_groups[name].const_rg if replica_groups else None
        return gather_replica_sharded_tensor(t, use_io_tiles, group)

    return _graph_over("all_gather", tensors, gather)


def reduce_replica_sharded_tensor(
    t: Tensor,
    op: str = "add",
    replica_group: ReplicaGrouping | None = None,
    shard_group: ReplicaGrouping | None = None,
) -> Tensor:
    """Reduce over `replica_group`, and keep this replica's shard if `shard_group` divides it."""
    reducing = replica_group or popxl.gir().replica_grouping()
    sharding = shard_group or reducing
    if not _divides(sharding, t):
        return strided.replicated_all_reduce_strided(t, op, reducing)
    if sharding == reducing:
        return strided.replicated_reduce_scatter_strided(t, op, reducing, True)
    whole = strided.replicated_all_reduce_strided(t, op, reducing)
    return ops.collectives.replica_sharded_slice(whole, sharding)


def reduce_replica_sharded_graph(
    tensors: NamedTensors,
    op: str = "add",
    use_io_tiles: bool = False,
    shard_groups: NamedReplicaGrouping | None = None,
    replica_group: ReplicaGrouping | None = None,
) -> tuple[GraphWithNamedArgs, list[str]]:
    groups = shard_groups.to_dict() if shard_groups else {}

    def reduce(name: str, t: Tensor) -> Tensor:
        t = ops.io_tile_copy(t) if use_io_tiles else t
        return reduce_replica_sharded_tensor(t, op, replica_group, groups.get(name))

    with _tiles(use_io_tiles):
        return _graph_over("replica_reduce", tensors, reduce)
