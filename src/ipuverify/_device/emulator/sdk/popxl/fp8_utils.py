"""fp8 casts on the host. Both directions multiply by 2 ** log2_scale."""

from __future__ import annotations

from typing import Any

import numpy as np

from ipuverify._device.emulator import SdkError, fp8

from . import dtypes

max_scaling_bias = 31
min_scaling_bias = -31

_WIDE = (dtypes.float16, dtypes.float32, dtypes.float64)


def _scale(log2_scale: int) -> float:
    if not -32 <= log2_scale < 32:
        raise SdkError(f"log2Scale is {log2_scale} but must be in the range [-32, 32)")
    return 2.0 ** int(log2_scale)


def host_pow2scale_cast_to_fp8(
    src: Any, dtype: dtypes.dtype | None = None, log2_scale: int = 0, nan_on_overflow: bool = True
) -> np.ndarray:
    src = np.asarray(src.detach() if hasattr(src, "detach") else src)
    if dtype is None or dtype.as_numpy() not in fp8.FORMATS:
        raise RuntimeError(f"dtype {dtype} not currently supported.")
    if src.dtype.kind != "f":
        raise RuntimeError(f"src.dtype {src.dtype} not currently supported.")
    scaled = src.astype(np.float64) * _scale(log2_scale)
    codes = fp8.encode(scaled, dtype.as_numpy(), nan_on_overflow=nan_on_overflow)
    return np.asarray(codes, order="C").view(dtype.as_numpy())


def host_pow2scale_cast_from_fp8(
    src: np.ndarray, dtype: dtypes.dtype | None = None, log2_scale: int = 0
) -> np.ndarray:
    if src.dtype not in fp8.FORMATS:
        raise RuntimeError(f"src.dtype {src.dtype} not currently supported.")
    if dtype is None or dtype not in _WIDE:
        raise RuntimeError(f"dtype {dtype} not currently supported.")
    values = fp8.decode(src.view(np.uint8), src.dtype) * np.float32(_scale(log2_scale))
    with np.errstate(over="ignore"):
        return np.asarray(values, dtype.as_numpy())
