"""Rotary position embedding, over neighbouring pairs of features."""

from __future__ import annotations

from typing import Any

import numpy as np
import popxl
from popxl import Tensor, ops


def trig_tables(
    seq_len: int, rotary_dim: int, base: int = 10000, np_dtype: Any = "float32"
) -> tuple[np.ndarray, np.ndarray]:
    """The sine and cosine of each position and pair, computed in `np_dtype`."""
    rates = base ** -(np.arange(0, rotary_dim, 2, dtype=np_dtype) / rotary_dim)
    angles = np.arange(seq_len, dtype=np_dtype)[:, None] * rates
    return np.sin(angles), np.cos(angles)


def trig_table_constants(
    seq_len: int, rotary_dim: int, base: int = 10000, dtype: popxl.dtype = popxl.float32
) -> tuple[Tensor, ...]:
    tables = trig_tables(seq_len, rotary_dim, base, dtype.as_numpy())
    return tuple(popxl.constant(table, dtype) for table in tables)


def rotary_pos_embed(t: Tensor, sin: Tensor, cos: Tensor, rotary_dim: int | None = None) -> Tensor:
    """`t` is (batch, position, head, feature). Features from `rotary_dim` on are left alone."""
    assert t.rank == 4
    width = rotary_dim or t.shape[3]
    sin, cos = (x.detach().reshape((-1, x.shape[-2], 1, x.shape[-1], 1)) for x in (sin, cos))
    a, b = ops.split(t[:, :, :, :width].reshape((*t.shape[:3], -1, 2)), 2, 4)
    turned = ops.concat([a * cos - b * sin, b * cos + a * sin], 4).reshape((*t.shape[:3], width))
    return turned if width == t.shape[3] else ops.concat([turned, t[:, :, :, width:]], 3)
