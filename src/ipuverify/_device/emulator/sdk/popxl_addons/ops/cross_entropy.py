from __future__ import annotations

from popxl import Tensor, ops


def cross_entropy(
    x: Tensor, labels: Tensor, ignore_index: int | None = None, reduction: str = "mean"
) -> Tensor:
    return ops.nll_loss(ops.softmax(x, -1), labels, ignore_index, reduction)


def cross_entropy_with_grad(
    x: Tensor,
    labels: Tensor,
    loss_scaling: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    probs = ops.softmax(x, -1)
    return ops.nll_loss_with_softmax_grad(probs, labels, loss_scaling, ignore_index, reduction)
