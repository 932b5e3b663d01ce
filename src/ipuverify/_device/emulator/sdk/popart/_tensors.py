"""How a model's inputs are described to the builder."""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np

from ipuverify._device.emulator import SdkError

ReplicatedStreamMode = Enum("ReplicatedStreamMode", "Broadcast Replicate", start=0)

_NAMES = "BOOL FLOAT16 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
_DTYPES: dict[str, np.dtype] = {
    "FLOAT": np.dtype("float32"),
    "FLOAT32": np.dtype("float32"),
    "DOUBLE": np.dtype("float64"),
    **{name: np.dtype(name.lower()) for name in _NAMES.split()},
}


def dtype_named(name: str) -> np.dtype:
    if name not in _DTYPES:
        raise SdkError(f"{name!r} is not a data type; use one of {', '.join(_DTYPES)}")
    return _DTYPES[name]


class TensorInfo:
    """Takes an array, or a type and a shape. The type is PopART's name for it, or numpy's own."""

    def __init__(self, *args: Any) -> None:
        dtype, shape = (args[0].dtype, args[0].shape) if len(args) == 1 else args
        self._dtype = dtype_named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
        self._shape = [int(size) for size in shape]

    def shape(self) -> list[int]:
        return list(self._shape)

    def data_type_lcase(self) -> str:
        return self._dtype.name


class InputSettings:
    # The argument's name is misspelt in the SDK.
    def __init__(
        self, relicatedStreamMode: ReplicatedStreamMode = ReplicatedStreamMode.Replicate
    ) -> None:
        self._mode = relicatedStreamMode

    def replicatedStreamMode(self) -> ReplicatedStreamMode:
        return self._mode
