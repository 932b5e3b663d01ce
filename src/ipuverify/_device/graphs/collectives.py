"""Collectives in each of the forms that popxl and popxl-addons have."""

from __future__ import annotations

from typing import Any

import popxl
from popxl.ops import collectives
from popxl_addons.ops import replicated_all_reduce_TP as tensor_parallel
from popxl_addons.ops import replicated_strided_collectives as strided

from ipuverify._device.graphs.weights import grouping


def _in_place(x: popxl.Tensor, op: Any, group: popxl.ReplicaGrouping) -> popxl.Tensor:
    copy = x.reshape(x.shape)
    collectives.replicated_all_reduce_(copy, op, group)
    return copy


def _scatter_gather(x: popxl.Tensor, op: Any, group: popxl.ReplicaGrouping) -> popxl.Tensor:
    shard = collectives.replicated_reduce_scatter(x, op, group, True)
    return collectives.replicated_all_gather(shard, group=group, output_shape="meta_shape")


def _strided_scatter_gather(x: popxl.Tensor, op: Any, group: popxl.ReplicaGrouping) -> popxl.Tensor:
    shard = strided.replicated_reduce_scatter_strided(x, op, group, True)
    return strided.replicated_all_gather_strided(shard, group)


_ALL_REDUCE: dict[str, Any] = {
    "core": collectives.replicated_all_reduce,
    "in_place": _in_place,
    "scatter_gather": _scatter_gather,
    "tensor_parallel": tensor_parallel.replicated_all_reduce,
    "identical_grad_inputs": tensor_parallel.replicated_all_reduce_identical_grad_inputs,
    "strided": strided.replicated_all_reduce_strided,
    "strided_identical_grad_inputs": strided.replicated_all_reduce_strided_identical_grad_inputs,
    "strided_scatter_gather": _strided_scatter_gather,
}


def all_reduce(
    x: popxl.Tensor, *, stride: int, group_size: int, operator: str, form: str = "core"
) -> popxl.Tensor:
    return _ALL_REDUCE[form](x, operator, grouping(stride, group_size))


def all_gather(
    x: popxl.Tensor, *, stride: int, group_size: int, mode: Any = "new_axis", axis: int = 0
) -> popxl.Tensor:
    group = grouping(stride, group_size)
    if mode == "flat":
        return strided.replicated_all_gather_strided(x, group)
    return collectives.replicated_all_gather(x, axis, group, mode)


def reduce_scatter(
    x: popxl.Tensor, *, stride: int, group_size: int, operator: Any, form: str = "core"
) -> popxl.Tensor:
    if form == "strided":
        return strided.replicated_reduce_scatter_strided(x, operator, grouping(stride, group_size))
    return collectives.replicated_reduce_scatter(x, operator, grouping(stride, group_size))


def replicated_slice(x: popxl.Tensor, *, stride: int, group_size: int, axis: int) -> popxl.Tensor:
    return collectives.replicated_slice(x, axis, grouping(stride, group_size))
