"""Classification losses, composed from simpler ops."""

from __future__ import annotations

import math

import numpy as np

from ipuverify._device.emulator import SdkError
from ipuverify._device.emulator.ops.table import checked_axis

from .. import dtypes
from ..tensor import Constant, Tensor, constant
from . import _arithmetic as _ops


def _is_class(labels: Tensor, count: int, axis: int) -> Tensor:
    """A mask with a new axis that runs over the classes."""
    classes = np.arange(count).reshape(-1, *(1,) * (labels.rank - axis))
    spread = labels.reshape((*labels.shape[:axis], 1, *labels.shape[axis:]))
    return _ops.equal(spread, constant(classes, labels.dtype))


def onehot(t: Tensor, num_classes: Tensor, values: Tensor, axis: int) -> Tensor:
    """`values` is (off, on)."""
    if not isinstance(num_classes, Constant):
        raise SdkError(f"the number of classes must be a constant, unlike {num_classes}")
    mask = _is_class(t, num_classes._data.item(), checked_axis(axis, t.rank + 1))
    return _ops.where(mask, values[1], values[0])


def _targets(
    probs: Tensor, labels: Tensor, ignore_index: int | None, reduction: str
) -> tuple[Tensor, Tensor]:
    """The labels one-hot, and each sample's weight in the loss."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"Not a valid reduction: {reduction}. Must be mean, sum or none")
    labels = labels.reshape(probs.shape[:-1])
    hot = _ops.cast(_is_class(labels, probs.shape[-1], labels.rank), probs.dtype)
    weights: Tensor = constant(np.ones(labels.shape), probs.dtype)
    if ignore_index is not None:
        ignored = _ops.equal(labels, constant(np.array(ignore_index).astype(labels._spec.dtype)))
        weights = _ops.cast(~ignored, probs.dtype)
    if reduction == "mean":
        weights = weights / _ops.clip(_ops.sum(weights), 1, math.inf)
    return hot, weights


def nll_loss(
    probs: Tensor,
    labels: Tensor,
    ignore_index: int | None = None,
    reduction: str = "mean",
    log_prob: bool = False,
) -> Tensor:
    hot, weights = _targets(probs, labels, ignore_index, reduction)
    chosen = _ops.sum(probs * hot, -1)
    floor = 6.104e-05 if probs.dtype == dtypes.float16 else 1e-7  # PopART's, to keep log finite
    losses = -(chosen if log_prob else _ops.log(_ops.clip(chosen, floor))) * weights
    return losses if reduction == "none" else _ops.sum(losses)


def nll_loss_with_softmax_grad(
    probs: Tensor,
    labels: Tensor,
    loss_grad: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient with respect to the input of the softmax that gave `probs`."""
    hot, weights = _targets(probs, labels, ignore_index, reduction)
    weights = weights * _ops.cast(probs._ensure_tensor(loss_grad, dtypes.float32), probs.dtype)
    gradient = (probs - hot) * weights.reshape((*weights.shape, 1))
    return nll_loss(probs, labels, ignore_index, reduction), gradient
