"""The entries of the op table that only ONNX graphs use. `graphcore` has checked their inputs."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import arithmetic, fp8, norms
from ..arithmetic import FLOAT, HALF
from ..ops import OPS, Call, Op, Spec
from ..ops.elementwise import power_of_two
from ..ops.table import aligned, same

CODES = np.dtype("uint8")


def _unstable_softmax(c: Call, x: np.ndarray) -> np.ndarray:
    powers = c.round(np.exp(x))
    return c.round(powers * c.round(1 / arithmetic.total(c.fpu, powers, (x.ndim - 1,))))


def _norm_ce(c: Call, x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, eps: float) -> Any:
    """A lone row has a kernel of its own, which squares the mean before rounding it."""
    width = c.out.shape[-1]
    x, layout = x.reshape(len(x), -1, width), norms.Layout(axes=(2,))
    mean, mean_square = layout.mean(c.fpu, x, FLOAT), layout.mean(c.fpu, x * x, FLOAT)
    stored = c.round(mean)
    if x.shape[1] == 1:
        variance = mean_square - mean * mean
    else:
        variance = np.maximum(mean_square - stored * stored, 0)
    inverse_std = c.round(1 / np.sqrt(variance + np.float32(eps)))
    whitened = norms.whiten(c.fpu, x, stored, inverse_std, HALF)
    gamma, beta = (p.reshape(len(p), 1, width) for p in (gamma, beta))
    return norms.scale_and_shift(c.fpu, whitened, gamma, beta, HALF).reshape(-1, *c.out.shape)


def _cache_shape(step: Spec, update: Spec, axis: int, slots: int) -> Spec:
    return Spec((*update.shape[:axis], slots, *update.shape[axis + 1 :]), update.dtype)


def _kv_cache(c: Call, step: Any, update: Any, state: Any, axis: int, slots: int) -> np.ndarray:
    """A shift register with the newest entries first. Step 0 clears it."""
    step, state = aligned(step.reshape(-1), state)
    old = np.where(step == 0, np.float32(0), state)
    count = max(len(old), len(update))
    parts = [np.broadcast_to(x, (count, *x.shape[1:])) for x in (update, old)]
    return np.concatenate(parts, axis + 1).take(range(slots), axis + 1)


def _unpacked_shape(packed: Spec, *others: Spec, axis: int) -> Spec:
    return Spec((2 * packed.shape[axis], packed.shape[1 - axis]), HALF)


def _int4_to_half(c: Call, packed: Any, scale: Any, *hint: Any, axis: int) -> np.ndarray:
    """Nibbles are two's complement, and the high one comes first."""
    packed = packed.swapaxes(1, 2) if axis else packed
    codes = np.stack([packed >> 4, ((packed & 15) ^ 8) - 8], 2).reshape(-1, *c.out.shape)
    return c.round(codes.astype(FLOAT) * scale[:, None])


def _cast_to_codes(c: Call, x: np.ndarray, scale: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """It divides by 2 ** scale, where popxl's cast multiplies."""
    scaled = np.divide(*aligned(x, power_of_two(c, scale[:, 0])))
    return fp8.encode(scaled, dtype, nan_on_overflow=c.fpu.trap or not c.fpu.hardware)


def _as_half(*specs: Spec) -> list[Spec]:
    return [spec._replace(dtype=HALF) for spec in specs]


def _matmul_of_codes(
    c: Call, a: Any, b: Any, a_scale: Any, b_scale: Any, formats: Any, partials: np.dtype
) -> np.ndarray:
    def decoded(codes: np.ndarray, dtype: np.dtype, scale: np.ndarray) -> np.ndarray:
        factor = power_of_two(c, scale[:, 0]).astype(FLOAT)
        return np.multiply(*aligned(fp8.decode(codes, dtype), factor))

    b = decoded(b, formats[1], b_scale)
    if c.inputs[0].dtype == HALF:
        b = c.round(b)
    else:
        a = decoded(a, formats[0], a_scale)
    call = c._replace(inputs=_as_half(*c.inputs[:2]))
    return OPS["matmul"].compute(call, a, b, partials=partials)


def _all_reduce_product(c: Call, x: np.ndarray, group: Any) -> np.ndarray:
    first, *rest = c.fpu.order(group.size)
    out = x[:, first]
    for member in rest:
        out = c.round(out * x[:, member])
    return out[:, None]


OPS.update(
    unstable_softmax=Op(same, _unstable_softmax),
    norm_ce=Op(same, _norm_ce),
    kv_cache=Op(_cache_shape, _kv_cache, kind="exact"),
    int4_to_half=Op(_unpacked_shape, _int4_to_half),
    cast_to_codes=Op(lambda x, scale, dtype: Spec(x.shape, CODES), _cast_to_codes, kind="exact"),
    matmul_of_codes=Op(
        lambda a, b, *scales, formats, partials: OPS["matmul"].shape(*_as_half(a, b), partials),
        _matmul_of_codes,
    ),
    all_reduce_product=Op(same, _all_reduce_product, kind="collective"),
)
