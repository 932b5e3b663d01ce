"""Recipes for variables: a graph input now, and any number of variables later."""

from __future__ import annotations

import itertools
import math
import os
from typing import Any, Iterable, Iterator

import numpy as np
import popxl
from popxl import ReplicaGrouping, Tensor
from popxl.context import _CONTEXT
from popxl.utils import to_numpy

from .dot_tree import DotTree
from .named_replica_grouping import NamedReplicaGrouping
from .named_tensors import NamedTensors


class _Initialiser:
    """A callable that knows its shape, so that nothing is drawn until a variable is made."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape


def _draws(source: Any) -> tuple[Iterator[Any], Any]:
    """The endless or finite draws from `source`, and a sample with their shape."""
    if callable(source):
        draws = (source() for _ in itertools.count())
        if isinstance(source, _Initialiser):
            return draws, source
        try:
            source()  # the SDK's trial call, which moves a random state on
        except Exception as error:
            raise ValueError("Passed callable via `data_iter` throws error.") from error
    elif isinstance(source, Iterable):
        draws = (item for item in source)
    else:
        raise ValueError("`data_iter` must be an iterable or callable.")
    first = next(draws)
    if not isinstance(first, (float, int, np.generic, Iterable)):
        raise ValueError(f"`data_iter` must give arrays or tensors. It gave {first!r}.")
    return itertools.chain([first], draws), first


class VariableFactory:
    """`data_iter` gives one replica's data. It is drawn from once for each group."""

    def __init__(
        self,
        data_iter: Any,
        dtype: popxl.dtype | None = None,
        name: str | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        shard_over: int = 1,
    ) -> None:
        self.data_iter, first = _draws(data_iter)
        self.name, self.by_ref = name, by_ref
        self._site = _CONTEXT._site()  # its variables are known by the line that declares them
        self.dtype = dtype or popxl.dtype.as_dtype(first)
        self.replica_grouping = replica_grouping or popxl.gir().replica_grouping()
        self.replica_sharded = shard_over > 1
        self.shape, self.meta_shape = first.shape, None
        if self.replica_sharded:
            assert shard_over <= self.replica_grouping.group_size
            self.shape, self.meta_shape = (math.prod(self.shape) // shard_over,), self.shape

    def create_input(self, prefix: str | None = None) -> Tensor:
        name = self.name if prefix is None else f"{prefix}.{self.name}"
        return popxl.graph_input(self.shape, self.dtype, name, self.by_ref, self.meta_shape)

    def _shape_on_host(self) -> tuple[int, ...]:
        groups = self.replica_grouping.num_groups
        return (*([groups] if groups > 1 else []), *(self.meta_shape or self.shape))

    def next_data(self, empty: bool = False) -> Any:
        if empty:
            return np.zeros(self._shape_on_host(), self.dtype.as_numpy())
        draws = [next(self.data_iter) for _ in range(self.replica_grouping.num_groups)]
        return np.stack([to_numpy(x, copy=False) for x in draws]) if len(draws) > 1 else draws[0]

    def next_memmap(
        self, memmap_dir: str, name: str, empty: bool = False, read_only_if_exists: bool = False
    ) -> np.memmap:
        os.makedirs(memmap_dir, exist_ok=True)
        path = os.path.join(memmap_dir, f"{name}.npy")
        mode: Any = "w+" if not os.path.exists(path) else "r" if read_only_if_exists else "r+"
        data = np.memmap(path, self.dtype.as_numpy(), mode, shape=self._shape_on_host())
        if mode == "w+" and not empty:
            data[...] = self.next_data()
        return data

    def _data(self, name: Any, empty: bool, folder: str | None, read_only: bool) -> Any:
        return self.next_memmap(folder, name, empty, read_only) if folder else self.next_data(empty)

    def create_tensor(
        self,
        name: str | None = None,
        empty: bool = False,
        memmap_dir: str | None = None,
        read_only_if_exists: bool = False,
    ) -> Tensor:
        name = name or self.name
        data = self._data(name, empty, memmap_dir, read_only_if_exists)
        with _CONTEXT._setting("_credited", self._site):
            return popxl.variable(data, self.dtype, name, replica_grouping=self.replica_grouping)

    def create_remote_tensor(
        self,
        buffer: popxl.RemoteBuffer,
        entry: int,
        name: str | None = None,
        empty: bool = False,
        memmap_dir: str | None = None,
        read_only_if_exists: bool = False,
    ) -> Tensor:
        name = name or self.name
        data = self._data(name, empty, memmap_dir, read_only_if_exists)
        create = (
            popxl.remote_replica_sharded_variable if buffer.meta_shape else popxl.remote_variable
        )
        with _CONTEXT._setting("_credited", self._site):
            return create(
                data, buffer, entry, self.dtype, name, replica_grouping=self.replica_grouping
            )


class NamedVariableFactories(DotTree[VariableFactory]):
    def _each(self, prefix: str | None) -> list[tuple[str, str, VariableFactory]]:
        start = f"{prefix}." if prefix else ""
        return [(name, start + name, factory) for name, factory in zip(*self.unpack())]

    def init(
        self,
        prefix: str | None = None,
        empty: bool = False,
        memmap_dir: str | None = None,
        read_only_if_exists: bool = False,
    ) -> NamedTensors:
        how = empty, memmap_dir, read_only_if_exists
        made = {key: f.create_tensor(name, *how) for key, name, f in self._each(prefix)}
        return NamedTensors.from_dict(made)

    def init_remote(
        self,
        buffers: DotTree[popxl.RemoteBuffer],
        entry: int = 0,
        prefix: str | None = None,
        empty: bool = False,
        memmap_dir: str | None = None,
        read_only_if_exists: bool = False,
    ) -> NamedTensors:
        how = empty, memmap_dir, read_only_if_exists
        made = {
            key: f.create_remote_tensor(buffers[key], entry, name, *how)
            for key, name, f in self._each(prefix)
        }
        return NamedTensors.from_dict(made)

    def init_zero(self) -> NamedTensors:
        made = {key: popxl.ops.init(f.shape, f.dtype, key) for key, f in self.to_dict().items()}
        return NamedTensors.from_dict(made)

    init_undef = init_zero

    @property
    def replica_groupings(self) -> NamedReplicaGrouping:
        groupings = {key: factory.replica_grouping for key, factory in self.to_dict().items()}
        return NamedReplicaGrouping.from_dict(groupings)


def add_variable_input(
    name: str,
    data_iter: Any,
    dtype: popxl.dtype | None = None,
    by_ref: bool = False,
    replica_grouping: ReplicaGrouping | None = None,
) -> tuple[Tensor, VariableFactory]:
    return add_replica_sharded_variable_input(name, data_iter, dtype, by_ref, replica_grouping, 1)


def add_replica_sharded_variable_input(
    name: str,
    data_iter: Any,
    dtype: popxl.dtype | None = None,
    by_ref: bool = False,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
) -> tuple[Tensor, VariableFactory]:
    shards = shard_over or (replica_grouping or popxl.gir().replica_grouping()).group_size
    factory = VariableFactory(data_iter, dtype, name, by_ref, replica_grouping, shards)
    return factory.create_input(), factory
