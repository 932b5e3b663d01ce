import popxl
from popxl import Tensor, ops


def fp8_amax_scale(src: Tensor, dtype: popxl.dtype = popxl.float8_143) -> Tensor:
    """The largest log2 scale at which no element of `src` overflows `dtype`."""
    if src.dtype not in (popxl.float16, popxl.float32):
        raise RuntimeError(f"dtype {src.dtype} not currently supported.")
    room = (240 if dtype == popxl.float8_143 else 57344) / ops.max(ops.abs(src))
    return ops.clip(ops.cast(ops.floor(ops.log2(room)), popxl.int32), -31, 31)
