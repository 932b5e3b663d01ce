"""Remote buffers for named weights, and graphs that load and store them."""

from __future__ import annotations

import math
from typing import Any, Mapping

import popxl
from popxl import RemoteBuffer, ReplicaGrouping, ops

from .dot_tree import DotTree
from .graph import GraphWithNamedArgs
from .named_tensors import NamedTensors
from .rts import _tiles
from .variable_factory import NamedVariableFactories


class NamedRemoteBuffers(DotTree[RemoteBuffer]):
    pass


def create_remote_buffer(
    spec: popxl.TensorSpec,
    entries: int = 1,
    replica_group: ReplicaGrouping | None = None,
    shard_over: int | None = None,
) -> RemoteBuffer:
    """Unlike popxl's own buffers, it refuses a size that the shards do not divide."""
    group = replica_group or popxl.gir().replica_grouping()
    shards, size = shard_over or group.group_size, math.prod(spec.shape)
    if spec.meta_shape or shards == 1:
        buffer = popxl.remote_buffer(spec.shape, spec.dtype, entries)
        buffer.meta_shape = spec.meta_shape or ()
        return buffer
    if size % shards:
        raise ValueError(f"Can't shard tensor with {size} elements over {shards} replicas")
    leading = (group.num_groups,) if group.num_groups > 1 else ()
    return popxl.replica_sharded_buffer((*leading, *spec.shape), spec.dtype, group, shards, entries)


def named_buffers(tensors: NamedTensors, entries: int = 1) -> NamedRemoteBuffers:
    raise TypeError("named_buffers is broken in SDK 3.4: use named_variable_buffers")


def named_variable_buffers(
    factories: NamedVariableFactories, entries: int = 1, shard_over_dict: Any = True
) -> NamedRemoteBuffers:
    """`shard_over_dict` is True for whole groups, False for none, a number, or numbers by name."""
    if not isinstance(shard_over_dict, (Mapping, int)):
        raise ValueError("shard_over_dict must be a dictionary, an integer or a boolean")
    buffers = {}
    for name, f in factories.to_dict().items():
        shards: Any = shard_over_dict
        if isinstance(shards, Mapping):
            shards = shards.get(name)
        elif isinstance(shards, bool):
            shards = None if shards else 1
        elif not 1 <= shards <= f.replica_grouping.group_size:
            raise ValueError(f"Invalid shard_over_dict int value: {shards}")
        spec = popxl.TensorSpec(f.shape, f.dtype, f.meta_shape)
        buffers[name] = create_remote_buffer(spec, entries, f.replica_grouping, shards)
    return NamedRemoteBuffers.from_dict(buffers)


def load_remote(
    buffers: NamedRemoteBuffers, entry: Any = 0, use_io_tiles: bool = False
) -> NamedTensors:
    with popxl.in_sequence(False), _tiles(use_io_tiles):
        loaded = {name: ops.remote_load(b, entry, name) for name, b in buffers.to_dict().items()}
    return NamedTensors.from_dict(loaded)


def store_remote(
    buffers: NamedRemoteBuffers, tensors: NamedTensors, entry: Any = 0, use_io_tiles: bool = False
) -> None:
    with popxl.in_sequence(False), _tiles(use_io_tiles):
        for buffer, t in buffers.to_mapping(tensors).items():
            ops.remote_store(buffer, entry, t)


def _entry_input(buffers: NamedRemoteBuffers, entries: int, name: str) -> popxl.Tensor:
    for buffer in buffers.values_flat():
        buffer.entries = max(buffer.entries, entries)
    return popxl.graph_input((), popxl.int32, name)


def load_remote_graph(
    buffers: NamedRemoteBuffers, entries: int = 1, use_io_tiles: bool = False
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph from an entry's number to its tensors, and their names."""
    with popxl.gir().create_empty_graph("load_remote") as graph:
        entry = _entry_input(buffers, entries, "load_index")
        names, tensors = load_remote(buffers, entry, use_io_tiles).unpack()
        for t in tensors:
            popxl.graph_output(t)
    return GraphWithNamedArgs(graph), list(names)


def store_remote_graph(
    buffers: NamedRemoteBuffers, entries: int = 1, use_io_tiles: bool = False
) -> GraphWithNamedArgs:
    with popxl.gir().create_empty_graph("store_remote") as graph:
        entry = _entry_input(buffers, entries, "store_index")
        inputs = NamedTensors.from_dict(
            {
                name: popxl.graph_input(b.tensor_shape, b.tensor_dtype, name, False, b.meta_shape)
                for name, b in zip(*buffers.unpack())
            }
        )
        store_remote(buffers, inputs, entry, use_io_tiles)
    return GraphWithNamedArgs(graph, inputs)
