"""The IPU's two 8-bit float formats. Code 0x80 is the only NaN; there is no infinity and no -0."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

NAN = 0x80


class Fp8Format(NamedTuple):
    mantissa_bits: int
    bias: int


F143 = np.dtype([("float8_143", "u1")])
F152 = np.dtype([("float8_152", "u1")])
FORMATS = {F143: Fp8Format(mantissa_bits=3, bias=8), F152: Fp8Format(mantissa_bits=2, bias=16)}


@functools.lru_cache(maxsize=None)
def _values(dtype: np.dtype) -> np.ndarray:
    bits, bias = FORMATS[dtype]
    exponent, fraction = np.divmod(np.arange(128), 1 << bits)
    size = (fraction / (1 << bits) + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([size, [np.nan], -size[1:]]).astype(np.float32)


def decode(codes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The float32 value of each uint8 code."""
    return _values(dtype).take(codes)


def encode(x: np.ndarray, dtype: np.dtype, *, nan_on_overflow: bool) -> np.ndarray:
    """The nearest uint8 code, ties to even. NaN and infinity give NaN; overflow may clamp."""
    bits, bias = FORMATS[dtype]
    finite = np.isfinite(x)
    size = np.where(finite, np.abs(x), 0).astype(np.float64)
    exponent = np.frexp(np.maximum(size, 2.0 ** (1 - bias)))[1] - 1
    code = np.rint(np.ldexp(size, bits - exponent)) + (exponent + bias - 1) * (1 << bits)
    invalid = ~finite | ((code > 127) & nan_on_overflow)
    code = np.minimum(code, 127) + 128 * ((x < 0) & (code > 0))
    return np.where(invalid, NAN, code).astype(np.uint8)
