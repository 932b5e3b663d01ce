"""Seeds for the random ops, as pairs of uint32."""

from __future__ import annotations

import numpy as np

MAX_UINT64 = 2**64 - 1


def create_seeds(
    seed: int,
    offset: int = 0,
    batches_per_step: int = 1,
    gradient_accumulation_factor: int = 1,
    replicas: int = 1,
) -> np.ndarray:
    """One seed for each batch, accumulation step and replica. Axes of length 1 are left out."""
    shape = batches_per_step, gradient_accumulation_factor, replicas
    wide = np.random.default_rng(seed + offset).integers(0, MAX_UINT64, shape, np.uint64, True)
    return np.stack(np.divmod(wide, np.uint64(2**32)), -1).astype(np.uint32).squeeze()


def uint64_to_two_uint32(num: int) -> tuple[int, int]:
    if not 0 <= num <= MAX_UINT64:
        raise ValueError(f"{num} cannot be represented as a uint64")
    return divmod(int(num), 2**32)


def two_uint32_to_uint64(a: int, b: int) -> int:
    if not (0 <= a < 2**32 and 0 <= b < 2**32):
        raise ValueError(f"{a} or {b} cannot be represented as a uint32")
    return int(a) << 32 | int(b)
