"""Matrix products with float or half partials."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from . import arithmetic
from .arithmetic import FLOAT, HALF, Fpu

CHANNELS_PER_PASS = 16  # the AMP unit stores half partials once per pass

_TILE = 48 * 1024  # outputs that stay in the L2 cache, with their scratch, for a whole contraction
_TILE_ROWS = 128
# At this scale a partial sum of 32768 or more overflows the shifter, and the NaN stays.
_TRIPWIRE = np.float32(2.0**100)


def _passes(fpu: Fpu, a: np.ndarray, b: np.ndarray, channels: int) -> np.ndarray:
    """The definition of half partials: widen, add one pass's products, round back."""
    out = fpu.round(a[..., :channels] @ b[..., :channels, :], HALF)
    for k in range(channels, a.shape[-1], channels):
        out = fpu.round(out + a[..., k : k + channels] @ b[..., k : k + channels, :], HALF)
    return out


def _aligned(shape: tuple[int, ...], value: float | np.floating) -> np.ndarray:
    """A filled array that starts on a cache line, which halves the time of a vector pass."""
    size = math.prod(shape)
    spare = np.full(size + 16, value, FLOAT)
    start = -spare.ctypes.data % 64 // 4
    return spare[start : start + size].reshape(shape)


def _fast_passes(a: np.ndarray, b: np.ndarray, shape: tuple[int, ...], channels: int) -> np.ndarray:
    """`_passes` under nearest rounding, in place. Not finite if a sum came near overflow."""
    a = a * _TRIPWIRE
    out, work = _aligned(shape, 0), _aligned(shape, 0)
    out_bits, work_bits = out.view(np.int32), work.view(np.int32)
    floor = _aligned(shape, arithmetic.HALF_MIN_NORMAL * _TRIPWIRE).view(np.int32)
    for k in range(0, a.shape[-1], channels):
        out += np.matmul(a[..., k : k + channels], b[..., k : k + channels, :], work)
        np.bitwise_and(out_bits, arithmetic.EXPONENT_BITS, work_bits)
        np.maximum(work_bits, floor, out=work_bits)
        work *= arithmetic.HALF_SHIFTER
        out += work
        out -= work
    return out / _TRIPWIRE


def _tile(fpu: Fpu, a: np.ndarray, b: np.ndarray, shape: tuple[int, ...], channels: int) -> Any:
    if fpu.noise is None and a.shape[-1] > 2 * channels:
        out = _fast_passes(a, b, shape, channels)
        if np.isfinite(out).all():
            return out
    return _passes(fpu, a, b, channels)


def _runs(length: int, limit: int) -> list[slice]:
    """Nearly equal runs of at most `limit`."""
    step = -(-length // -(-length // limit))
    return [slice(start, start + step) for start in range(0, length, step)]


def half_partials(fpu: Fpu, a: np.ndarray, b: np.ndarray, channels: int) -> np.ndarray:
    """`a @ b`, with the running sum rounded to float16 after every `channels` products."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2], b.shape[-1]
    if math.prod(batch) * rows * columns <= _TILE:
        return _tile(fpu, a, b, (*batch, rows, columns), channels)
    out = np.empty((*batch, rows, columns), FLOAT)
    a, b = np.broadcast_to(a, batch + a.shape[-2:]), np.broadcast_to(b, batch + b.shape[-2:])
    bands, strips = _runs(rows, _TILE_ROWS), _runs(columns, _TILE // min(rows, _TILE_ROWS))
    for at, strip, band in itertools.product(np.ndindex(*batch), strips, bands):
        tile = out[at][band, strip]
        tile[...] = _tile(fpu, a[at][band], b[at][:, strip], tile.shape, channels)
    return out


def matmul(
    fpu: Fpu,
    a: np.ndarray,
    b: np.ndarray,
    dtype: np.dtype,
    partials: np.dtype = FLOAT,
    channels: int = CHANNELS_PER_PASS,
) -> np.ndarray:
    """`a @ b` of widened arrays of rank 2 or more, stored as `dtype`.

    Partials are never narrower than the output. With a seed, the contraction is split into up
    to three runs of whole passes, as the planner may split it over tiles; they add in float32.
    """
    passes = max(1, -(-a.shape[-1] // channels))
    step = -(-passes // (1 + fpu.pick(3))) * channels
    out = None
    for k in range(0, passes * channels, step):
        x, y = a[..., k : k + step], b[..., k : k + step, :]
        piece = half_partials(fpu, x, y, channels) if partials == dtype == HALF else x @ y
        out = piece if out is None else np.add(out, piece, out=out)
    assert out is not None
    return fpu.round(out, dtype)
