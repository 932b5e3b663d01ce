"""fp8 in popxl. A `scale` here has Poplar's sign, as in PopRT: a code stands for its value times
2**scale. Each of popxl's ops multiplies by 2**log2_scale, so its cast to fp8 gets the negation.
"""

from __future__ import annotations

import numpy as np
import popxl
from popxl import ops

from ipuverify._device.graphs.weights import Built

_FORMATS = {"F143": popxl.float8_143, "F152": popxl.float8_152}


def _log2(scale: int) -> popxl.Tensor:
    return popxl.constant(scale, popxl.int32)


def _encoded(x: popxl.Tensor, fp8_format: str, scale: int) -> popxl.Tensor:
    return ops.pow2scale_cast_to_fp8(x, _log2(-scale), _FORMATS[fp8_format])


def fp8_cast(x: popxl.Tensor, *, fp8_format: str, scale: int) -> popxl.Tensor:
    """There and back, to float32, in which no two codes have the same value."""
    return ops.pow2scale_cast_from_fp8(_encoded(x, fp8_format, scale), _log2(scale), popxl.float32)


def fp8_matmul(
    x: popxl.Tensor,
    *,
    x_format: str = "half",
    x_scale: int = 0,
    w_format: str,
    w_scale: int,
    columns: int,
) -> Built:
    """With the `x_format` "half", only the weight is in fp8."""
    stored = _FORMATS[w_format].as_numpy()
    blank = np.zeros((x.shape[-1], columns), np.uint8).view(stored)
    w = popxl.variable(blank, _FORMATS[w_format], name="w")
    if x_format == "half":
        y = x @ ops.pow2scale_cast_from_fp8(w, _log2(w_scale), popxl.float16)
    else:
        y = ops.matmul_pow2scaled(_encoded(x, x_format, x_scale), w, _log2(x_scale + w_scale))
    return {"y": y}, lambda weights: {w: np.ascontiguousarray(weights["w_codes"].T).view(stored)}
