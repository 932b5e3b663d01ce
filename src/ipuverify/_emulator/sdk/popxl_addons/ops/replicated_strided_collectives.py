"""Collectives for any constant grouping. Only the all-reduce has a gradient."""

from __future__ import annotations

from popxl import ReplicaGrouping, Tensor
from popxl._recording import emit as _emit
from popxl.ops._collectives import _group

from . import _all_reduce

_OPERATORS = ("add", "mean")

replicated_all_reduce_strided = _all_reduce.all_reduce(_OPERATORS)
replicated_all_reduce_strided_identical_inputs = _all_reduce.all_reduce(_OPERATORS, skip=True)
replicated_all_reduce_strided_identical_grad_inputs = _all_reduce.all_reduce(
    _OPERATORS, skip_backward=True
)


def replicated_all_gather_strided(t: Tensor, group: ReplicaGrouping | None = None) -> Tensor:
    """The result is flat, unless `t` has a meta shape."""
    members = _group(group)
    flat = (members.size * t.nelms,)
    out = _emit("all_gather_strided", t, group=members, shape=flat)
    return out.reshape_(t.meta_shape) if t.meta_shape else out


def replicated_reduce_scatter_strided(
    t: Tensor,
    op: str = "add",
    group: ReplicaGrouping | None = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    return _emit(
        "reduce_scatter_strided",
        t,
        operator=_all_reduce.operator(op, _OPERATORS),
        group=_group(group),
        sharded=configure_output_for_replicated_tensor_sharding,
    )
