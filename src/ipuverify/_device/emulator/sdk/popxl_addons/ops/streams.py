from __future__ import annotations

from typing import Any

import numpy as np
import popxl
from popxl.utils import to_numpy


def host_load(
    t: Any, dtype: popxl.dtype, name: str
) -> tuple[np.ndarray, popxl.HostToDeviceStream, popxl.Tensor]:
    """The data as an array, a stream of its shape, and the tensor loaded from that."""
    stream = popxl.h2d_stream(t.shape, dtype, f"{name}_stream")
    return to_numpy(t, dtype), stream, popxl.ops.host_load(stream, name)


def host_store(t: popxl.Tensor) -> popxl.DeviceToHostStream:
    stream = popxl.d2h_stream(t.shape, t.dtype, f"{t.name}_stream")
    popxl.ops.host_store(stream, t)
    return stream
