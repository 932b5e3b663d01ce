"""Buffers in streaming memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterable

from . import dtypes
from .context import gir

if TYPE_CHECKING:
    from .tensor import Tensor


class RemoteBuffer:
    """`entries` tensors of one shape, for each replica."""

    def __init__(self, tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int):
        self.entries = entries
        self.set_remote_buffer_info(tensor_dtype, tensor_shape, entries)
        self.meta_shape: tuple[int, ...] = ()
        self._shard_over = 0  # known only for a replica_sharded_buffer
        self._current_ir = gir()
        self._current_ir._buffers.append(self)
        self._id = len(self._current_ir._buffers)

    def set_remote_buffer_info(
        self, tensor_dtype: dtypes.dtype, tensor_shape: Iterable[int], entries: int
    ) -> None:
        self._dtype, self._entries = tensor_dtype, entries
        self._shape = tuple(map(int, tensor_shape))

    def validate_tensor_matches_buffer(self, t: Tensor, num_shards: int = 1) -> None:
        shape = self._shape if num_shards == 1 else self.meta_shape
        if t.shape != shape or t.dtype != self._dtype:
            raise ValueError(
                f"Tensor {t.id} does not match buffer. It has shape {t.shape} and dtype {t.dtype}; "
                f"the buffer has {shape} and {self._dtype}."
            )

    @property
    def remote_buffer_id(self) -> int:
        return self._id

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def tensor_dtype(self) -> dtypes.dtype:
        return self._dtype

    @property
    def entries(self) -> int:
        return self._entries

    @entries.setter
    def entries(self, _entries: int) -> None:
        if _entries < 1:
            raise ValueError(f"Entries must be a non-zero, positive integer. Got {_entries}")
        self._entries = _entries


def remote_buffer(
    tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int = 1
) -> RemoteBuffer:
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)
