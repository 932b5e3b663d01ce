"""Element types. There is no bfloat16."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import sys
from typing import Any

import numpy as np

from ipuverify._device.emulator import fp8

np_dtype_float8_143 = fp8.F143
np_dtype_float8_152 = fp8.F152

_BY_NAME: dict[str, dtype] = {}
_NP_TO_POPXL: dict[np.dtype, dtype] = {}
_NOT_IN_TORCH = ("uint16", "uint32", "uint64", "float8_143", "float8_152")


class dtype:
    _name: str
    _numpy: np.dtype

    def __init__(self) -> None:
        raise TypeError("Cannot create popxl.dtypes.dtype instances.")

    @property
    def name(self) -> str:
        return self._name

    @property
    def is_complex(self) -> builtins.bool:
        return self._numpy.kind == "c"

    @property
    def is_int(self) -> builtins.bool:
        return self._numpy.kind in "iu"

    @property
    def is_floating_point(self) -> builtins.bool:
        return self._numpy.kind in "fV"

    @property
    def is_signed(self) -> builtins.bool:
        return self._numpy.kind not in "bu"

    @classmethod
    def from_name(cls, name: str) -> dtype:
        if not isinstance(name, str) or name not in _BY_NAME:
            raise ValueError(f"There is not a `popxl.dtype` that has a name: {name}.")
        return _BY_NAME[name]

    @classmethod
    def as_dtype(cls, type_value: Any) -> dtype:
        """The dtype of a name, a Python, numpy or torch type, or an array."""
        kind = (
            type_value if isinstance(type_value, type) else getattr(type_value, "dtype", type_value)
        )
        if isinstance(kind, dtype):
            return kind
        if kind is builtins.float:
            return float32
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(kind, torch.dtype):
            kind = str(kind).partition(".")[2]
        with contextlib.suppress(KeyError, TypeError, ValueError):
            return _BY_NAME[kind] if kind in _BY_NAME else _NP_TO_POPXL[np.dtype(kind)]
        raise ValueError(
            f"There is not a `popxl.dtype` that is compatible with value: {type_value}, "
            f"type: {type(type_value)}."
        )

    def as_numpy(self) -> np.dtype:
        return self._numpy

    def as_torch(self) -> Any:
        torch = importlib.import_module("torch")
        if self._name in _NOT_IN_TORCH:
            raise TypeError(f"`popxl.{self._name}` does not have a corresponding PyTorch dtype.")
        return getattr(torch, self._name)

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self._name}"

    def __reduce__(self) -> str:
        return self._name  # copies and pickles stay the one instance


def _define(name: str, numpy: np.dtype | None = None) -> dtype:
    self = object.__new__(dtype)
    self._name, self._numpy = name, np.dtype(name) if numpy is None else numpy
    _BY_NAME[name] = _NP_TO_POPXL[self._numpy] = self
    return self


bool = _define("bool")
int8 = _define("int8")
int16 = _define("int16")
int32 = _define("int32")
int64 = _define("int64")
uint8 = _define("uint8")
uint16 = _define("uint16")
uint32 = _define("uint32")
uint64 = _define("uint64")
float8_143 = _define("float8_143", np_dtype_float8_143)
float8_152 = _define("float8_152", np_dtype_float8_152)
half = float16 = _define("float16")
float = float32 = _define("float32")
double = float64 = _define("float64")
complex64 = _define("complex64")
complex128 = _define("complex128")


def __getattr__(name: str) -> dict[Any, dtype]:
    """The table of torch's dtypes is made on request, since torch is optional."""
    if name != "_PT_TO_POPXL":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return {kind.as_torch(): kind for kind in _BY_NAME.values() if kind.name not in _NOT_IN_TORCH}
