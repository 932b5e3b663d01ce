"""Small ops that torch has no spelling for, or one that its kernel does not follow."""

import torch
from torch import Tensor

from ipuverify._budget.spellings.table import spells

# torch's numbers for a loss's `reduction`.
_NONE, _MEAN = 0, 1


@spells("nonzero")
def nonzero(x: Tensor) -> Tensor:
    return (x != 0).nonzero()


@spells("median")
def median(x: Tensor) -> Tensor:
    return x.flatten().median(0).values


@spells("remainder")
def remainder(x: Tensor | float, divisor: Tensor | float) -> Tensor:
    return x - torch.div(x, divisor, rounding_mode="floor") * divisor


@spells("fmod")
def fmod(x: Tensor, divisor: Tensor | float) -> Tensor:
    return x - torch.div(x, divisor, rounding_mode="trunc") * divisor


@spells("soft_margin_loss")
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    """The kernel stores the exponential, which can overflow."""
    losses = (-x * target).exp().log1p()
    if reduction == _NONE:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()
