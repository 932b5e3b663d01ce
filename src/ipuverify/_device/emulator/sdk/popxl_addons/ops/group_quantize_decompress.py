"""4-bit weights. Each group has a scale and a bias. A uint16 holds four codes, highest first."""

from __future__ import annotations

import numpy as np
import popxl
from popxl import Tensor, ops

from ipuverify._device.emulator import provide_submodules as _provide_submodules

_PLACES = np.array([16**3, 16**2, 16, 1], np.uint16)


def group_quantize_decompress(
    t: Tensor, group_scale: Tensor, group_bias: Tensor, dim: int = -1
) -> Tensor:
    """`t` is (rows, groups, words). The float16 result is (rows, columns), unless `dim` is 0."""
    if t.rank != 3:
        raise NotImplementedError(f"The packed tensor must have rank 3, unlike {t}")
    per_group = (*t.shape[:2], 1)
    for factor in (group_scale, group_bias):
        if factor.shape not in (per_group, per_group[:2]):
            raise ValueError(f"{factor} must have one element for each group of {t}")
    codes = ops.cast(t.reshape((*t.shape, 1)) / _PLACES % 16, popxl.float16)
    scaled = codes.reshape((*t.shape[:2], -1)) * group_scale.reshape(per_group)
    out = (scaled + group_bias.reshape(per_group)).reshape((t.shape[0], -1))
    return out.T if dim == 0 else out


def group_quantize_decompress_numpy(
    t: np.ndarray, group_scale: np.ndarray, group_bias: np.ndarray, dim: int
) -> np.ndarray:
    codes = (t[..., None] // _PLACES % 16).reshape(*t.shape[:-1], -1).astype(np.float16)
    return np.moveaxis((codes * group_scale + group_bias).reshape(*t.shape[:-2], -1), -1, dim)


def group_quantize_compress_numpy(
    t: np.ndarray, group_size: int, dim: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The packed codes, scales and biases, with `dim` moved to the end."""
    if not np.isfinite(t).all():
        raise ValueError("Only finite values can be compressed")
    rows = np.moveaxis(t, dim, -1)
    groups = rows.reshape(*rows.shape[:-1], -1, group_size)
    low, high = (end(-1, keepdims=True).astype(np.float16) for end in (groups.min, groups.max))
    scale = (high - low) / np.float16(15)
    codes = np.round((groups - low) / scale).astype(np.uint16)
    return codes.reshape(*codes.shape[:-1], -1, 4) @ _PLACES, scale, low


_provide_submodules(__name__, "group_quantize_decompress")
