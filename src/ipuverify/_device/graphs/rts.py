"""Replicated tensor sharding (RTS): each replica of a group keeps part of the group's variable."""

from __future__ import annotations

import math
from typing import Any

import popxl
from popxl import ops
from popxl_addons.ops.replicated_strided_collectives import replicated_all_gather_strided

from ipuverify._device.graphs.weights import Built, Outputs, grouping, per_group, zeros


def shard_group(holders: popxl.ReplicaGrouping, shard_over: int) -> popxl.ReplicaGrouping:
    """The replicas that hold one whole copy between them."""
    return grouping(holders.const_rg.stride, shard_over)


def gather(shard: popxl.Tensor, group: popxl.ReplicaGrouping) -> popxl.Tensor:
    # The core gather is promised only for groups that are contiguous or span every replica, but
    # it is the only one that drops padding.
    padded = math.prod(shard.meta_shape) % group.group_size
    if group.stride > 1 and not padded:
        return replicated_all_gather_strided(shard, group)
    return ops.collectives.replicated_all_gather(shard, group=group)


def update_in_place(
    x: popxl.Tensor,
    *,
    stride: int,
    group_size: int,
    storage: str,
    update: str,
    shard_over: int = 1,
    transposed: bool = False,
    retrieval_mode: Any = "one_per_group",
) -> Built:
    """Each run gathers the variable, adds x to it or copies x over it, and gathers it again."""
    holders = grouping(stride, group_size)
    holders = holders.transpose() if transposed else holders
    group = shard_group(holders, shard_over)
    blank = zeros(holders, x.shape, x.dtype)
    options: Any = {"name": "w", "replica_grouping": holders, "retrieval_mode": retrieval_mode}
    sharded, buffer, entry = storage != "remote", None, 1
    if storage == "variable":
        variable, held = popxl.replica_sharded_variable(blank, shard_over=shard_over, **options)
    else:
        if sharded:
            buffer = popxl.replica_sharded_buffer(blank.shape, x.dtype, holders, shard_over, 2)
            variable = popxl.remote_replica_sharded_variable(blank, buffer, entry, **options)
        else:
            buffer = popxl.remote_buffer(x.shape, x.dtype, 2)
            variable = popxl.remote_variable(blank, buffer, entry, **options)
        held = ops.remote_load(buffer, entry)

    def whole() -> popxl.Tensor:
        return gather(held, group) if sharded else held.reshape(held.shape)

    before = whole()
    change = ops.collectives.replica_sharded_slice(x, group) if sharded else x
    (ops.add_ if update == "add" else ops.var_updates.copy_var_update_)(held, change)
    if buffer is not None:
        ops.remote_store(buffer, entry, held)
    outputs = {"before": before, "after": whole(), "stored": variable}
    # The SDK cannot write a variable that is retrieved from all replicas.
    writable = retrieval_mode == "one_per_group"
    return outputs, lambda weights: {variable: per_group(weights["w"])} if writable else {}


def sharding_factors(
    *, replicas: int, stride: int, group_size: int, elements: int, distributed: bool
) -> Outputs:
    """For each `shard_over` from 1 to one past the replicas, a shard's size, or 0 if refused.

    With `distributed`, this one replica is told that it is one instance of many, as PopDist does.
    """
    options = popxl.gcg().ir._pb_ir.getSessionOptions()
    options.enableDistributedReplicatedGraphs = distributed
    options.globalReplicationFactor = replicas if distributed else 1
    holders = grouping(stride, group_size)
    shape = zeros(holders, [elements], popxl.float32).shape
    sizes = []
    for shard_over in range(1, replicas + 2):
        try:
            buffer = popxl.replica_sharded_buffer(shape, popxl.float32, holders, shard_over)
            sizes.append(buffer.tensor_shape[0])
        except ValueError:
            sizes.append(0)
    options.enableDistributedReplicatedGraphs, options.globalReplicationFactor = False, 1
    return {"y": popxl.constant(sizes, popxl.int32)}
