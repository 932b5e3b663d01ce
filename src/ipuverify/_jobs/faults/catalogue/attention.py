"""Faults of the key-value cache and of softmax."""

from typing import Any

import numpy as np

from ipuverify._jobs.faults.catalogue import HALF
from ipuverify._jobs.faults.changes import fault


@fault("op:kv_cache", HALF, kv_cache=None)
def stale_slots_are_read(real: Any, c: Any, step: Any, *rest: Any, **options: Any) -> Any:
    """A new sequence does not clear the cache, so unwritten slots hold the last one's entries."""
    return real(c, np.maximum(step, 1), *rest, **options)


@fault("op:kv_cache", HALF, kv_cache=None)
def first_decode_skips_a_slot(
    real: Any, c: Any, step: Any, update: Any, state: Any, **options: Any
) -> Any:
    """The step after the first leaves a gap in the cache."""
    if (step == 1).all():
        state = real(c, step, np.zeros_like(update), state, **options)
    return real(c, step, update, state, **options)


@fault("op:softmax", HALF, softmax_v3=None)
def finite_stand_in_for_minus_infinity(real: Any, c: Any, x: Any, axis: int) -> Any:
    """A row is padded to a multiple of 8 with -10,000, which can outweigh its real scores."""
    width = x.shape[-1]
    padding = [(0, 0)] * (x.ndim - 1) + [(0, -width % 8)]
    return real(c, np.pad(x, padding, constant_values=-1e4), axis)[..., :width]
