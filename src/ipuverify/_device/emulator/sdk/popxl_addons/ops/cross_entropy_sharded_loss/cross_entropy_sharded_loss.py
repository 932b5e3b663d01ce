from __future__ import annotations

from popxl import ReplicaGrouping, Tensor, ops
from popxl._recording import emit
from popxl.ops._collectives import _group
from popxl.ops._losses import _is_class


def cross_entropy_sharded_loss(
    logits: Tensor,
    indices: Tensor,
    ignore_index: Tensor | None = None,
    replica_grouping: ReplicaGrouping | None = None,
    reduction: str = "mean",
    available_memory_proportion: float = 0.4,
) -> Tensor:
    """The classes are split over the group. `indices` count from this replica's first class."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"`reduction` should be `mean`, `sum` or `none`, not {reduction!r}")

    def over_classes(t: Tensor) -> Tensor:
        return emit("shared_sum", ops.sum(t, 1), operator="add", group=_group(replica_grouping))

    peak = ops.max(logits.detach(), 1, keepdims=True)
    shifted = logits - ops.collectives.replicated_all_reduce(peak, "max", replica_grouping)
    hot = ops.cast(_is_class(indices, logits.shape[1], 1), logits.dtype)
    losses = ops.log(over_classes(ops.exp(shifted))) - over_classes(shifted * hot)
    count: Tensor | int = losses.nelms
    if ignore_index is not None:
        kept = ops.cast(~ops.equal(indices, ignore_index), losses.dtype)
        losses, count = losses * kept, ops.sum(kept)
    return (
        losses if reduction == "none" else ops.sum(losses) / (count if reduction == "mean" else 1)
    )
