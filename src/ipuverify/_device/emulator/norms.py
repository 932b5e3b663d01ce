"""Normalisation as poplibs lowers it: where it rounds, forwards and backwards."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from . import arithmetic, warn_of_defect
from .arithmetic import FLOAT, Fpu


class NormLayout(NamedTuple):
    """Which elements share statistics."""

    axes: tuple[int, ...]
    distributed: bool = False  # axis 1 runs over the members of a group, who share them too

    def count(self, x: np.ndarray) -> int:
        return math.prod(x.shape[i] for i in self.axes) * (x.shape[1] if self.distributed else 1)

    def mean(self, fpu: Fpu, x: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """The sum is scaled in float32 before it is stored, so this mean cannot overflow."""
        return self.scaled_sum(fpu, x, 1 / self.count(x), dtype)

    def scaled_sum(self, fpu: Fpu, x: np.ndarray, scale: float, dtype: np.dtype) -> np.ndarray:
        out = fpu.round(arithmetic.total(fpu, x, self.axes) * scale, dtype)
        return arithmetic.ring_sum(fpu, out, dtype) if self.distributed else out


def statistics(
    fpu: Fpu, x: np.ndarray, layout: NormLayout, eps: float, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and 1 / sqrt(variance + eps), both stored as `dtype`."""
    mean = layout.mean(fpu, x, dtype)
    if fpu.stable_norm:
        centred = fpu.round(x - mean, dtype)
        variance = layout.mean(fpu, centred * centred, FLOAT)
    else:
        variance = np.maximum(layout.mean(fpu, x * x, FLOAT) - mean * mean, 0)
        # Rounding the mean moves the variance by up to machine epsilon times its square.
        if (np.finfo(dtype).eps * mean * mean > 0.1 * (variance + eps)).any():
            warn_of_defect(
                "one-pass variance loses its accuracy on rows whose mean is large against their "
                "spread; set enableStableNorm"
            )
    return mean, fpu.round(1 / np.sqrt(variance + eps), dtype)


def whiten(
    fpu: Fpu, x: np.ndarray, mean: np.ndarray, inverse_std: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    return fpu.round(fpu.round(x - mean, dtype) * inverse_std, dtype)


def scale_and_shift(
    fpu: Fpu, whitened: np.ndarray, gain: np.ndarray, bias: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    return fpu.round(fpu.round(whitened * gain, dtype) + bias, dtype)


def input_gradient(
    fpu: Fpu,
    dy: np.ndarray,
    whitened: np.ndarray,
    inverse_std: np.ndarray,
    layout: NormLayout,
    dtype: np.dtype,
) -> np.ndarray:
    """(dy - whitened * mean(dy * whitened) - mean(dy)) / std, dy having met the gain already.

    Each mean divides by n in two steps, to keep small sums from underflowing: by about n ** (3/4)
    as it is summed, and by the rest, a number that `dtype` holds, when it is used.
    """
    r, count = fpu.rounder(dtype), layout.count(dy)
    late = float(dtype.type(count**-0.25))
    along = layout.scaled_sum(fpu, r(dy * whitened), 1 / count / late, dtype)
    shift = layout.scaled_sum(fpu, dy, 1 / count / late, dtype)
    return r(r(r(dy - r(shift * late)) - late * r(whitened * along)) * inverse_std)


def parameter_gradients(
    fpu: Fpu, dy: np.ndarray, whitened: np.ndarray, axes: tuple[int, ...], dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of the gain and the bias: sums over `axes`."""
    r = fpu.rounder(dtype)
    return r(arithmetic.total(fpu, r(dy * whitened), axes)), r(arithmetic.total(fpu, dy, axes))
