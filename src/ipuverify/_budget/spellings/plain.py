"""Small ops that torch has no spelling for, or one that its kernel does not follow."""

import functools
from collections.abc import Sequence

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


@spells("nansum")
def nansum(
    x: Tensor,
    dim: list[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Over axes that lie apart, the kernel sums along the last and stores a running total."""
    x = x.masked_fill(x.isnan(), 0).to(dtype or x.dtype)
    axes = sorted(axis % x.ndim for axis in dim or ()) if x.ndim else []
    if not axes or axes[-1] - axes[0] < len(axes):
        return x.sum(dim, keepdim)
    others = axes[:-1]
    parts = x.sum(axes[-1], keepdim=True).movedim(others, list(range(len(others))))
    total = functools.reduce(torch.add, parts.flatten(0, len(others) - 1))
    total = total.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    return total if keepdim else total.squeeze(axes)


@spells("remainder")
def remainder(x: Tensor | float, divisor: Tensor | float) -> Tensor:
    return x - torch.div(x, divisor, rounding_mode="floor") * divisor


@spells("fmod")
def fmod(x: Tensor, divisor: Tensor | float) -> Tensor:
    return x - torch.div(x, divisor, rounding_mode="trunc") * divisor


@spells("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
def interpolate(x: Tensor, sizes: Sequence[int], aligned: bool, *scales: float | None) -> Tensor:
    """The kernel weights both neighbours, so that even two equal ones are rounded."""
    for axis, size in enumerate(sizes, 2):
        length, places = x.shape[axis], torch.arange(size, dtype=x.dtype)
        if aligned:
            places = places * ((length - 1) / max(size - 1, 1))
        else:
            scale = scales[axis - 2] if axis - 2 < len(scales) else None
            places = ((places + 0.5) * (1 / scale if scale else length / size) - 0.5).clamp(min=0)
        # Each input's weight is a tent, so that no index has to be rounded.
        distances = places.clamp(max=length - 1) - torch.arange(length, dtype=x.dtype)[:, None]
        x = (x.movedim(axis, -1) @ (1 - distances.abs()).relu()).movedim(-1, axis)
    return x.contiguous()


@spells("soft_margin_loss")
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    """The kernel stores the exponential, which can overflow."""
    losses = (-x * target).exp().log1p()
    if reduction == _NONE:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()
