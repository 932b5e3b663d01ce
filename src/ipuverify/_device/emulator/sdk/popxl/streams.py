"""Streams between the host and the device."""

from __future__ import annotations

from typing import Any, Iterable

from . import dtypes
from .context import gmg
from .tensor import Tensor, TensorSpec, _spec


class Stream:
    _stream_tensor: Tensor

    def __init__(self) -> None:
        raise NotImplementedError("Cannot construct a popxl.Stream directly.")

    @classmethod
    def _create(cls, shape: Iterable[int], dtype: dtypes.dtype, name: str) -> Any:
        self = object.__new__(cls)
        self._stream_tensor = Tensor._create(gmg(), _spec(shape, dtype), name)
        return self

    @property
    def dtype(self) -> dtypes.dtype:
        return self._stream_tensor.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._stream_tensor.shape

    @property
    def spec(self) -> TensorSpec:
        return self._stream_tensor.spec

    @property
    def tensor_id(self) -> str:
        return self._stream_tensor.id

    def __str__(self) -> str:
        return f"{type(self).__name__} {self._stream_tensor}"


class HostToDeviceStream(Stream):
    pass


class DeviceToHostStream(Stream):
    pass


def h2d_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None
) -> HostToDeviceStream:
    return HostToDeviceStream._create(shape, dtype, name or "h2d_stream")


def d2h_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None
) -> DeviceToHostStream:
    return DeviceToHostStream._create(shape, dtype, name or "d2h_stream")
