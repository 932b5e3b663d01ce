"""Running a graph on one micro-batch after another, through streams and remote buffers.

A buffer is a table: one column for each step, and one row for each layer that shares the graph.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

import popxl
from popxl import HostToDeviceStream, RemoteBuffer, ReplicaGrouping, Tensor, ops
from popxl.transforms import ExpectedConnectionType

from ..graph import GraphWithNamedArgs
from ..named_tensors import NamedTensors
from ..remote import create_remote_buffer
from ..rts import gather_replica_sharded_tensor

_Handles = Mapping[Tensor, Any]


@dataclass
class RemoteHandle:
    """`row_offset` is added to the caller's row, or maps it. None always means the first row."""

    buffer: RemoteBuffer
    row_offset: Any = 0
    shard_group: ReplicaGrouping | None = None

    def _entry(self, row: Tensor, column: Tensor, steps: int, rows: int) -> Tensor:
        """The entry's number. The buffer grows to hold every entry that can be asked for."""
        offset = self.row_offset
        if offset is None:
            rows, entry = 1, column
        elif callable(offset):
            entry = offset(row) * steps + column
        else:
            rows, entry = rows + offset, (row + offset) * steps + column
        self.buffer.entries = max(self.buffer.entries, rows * steps)
        return entry

    def _load(self, *place: Any) -> Tensor:
        t = ops.remote_load(self.buffer, self._entry(*place))
        return gather_replica_sharded_tensor(t, False, self.shard_group) if self.shard_group else t

    def _store(self, t: Tensor, *place: Any) -> None:
        if self.shard_group and self.shard_group.group_size > 1:
            t = ops.collectives.replica_sharded_slice(t, self.shard_group)
        ops.remote_store(self.buffer, self._entry(*place), t)


@dataclass
class BatchSerialResult:
    """`graph` takes a row, a seed if it needs one, and the inputs that it does not load."""

    graph: GraphWithNamedArgs
    stored_buffers: dict[Tensor, RemoteHandle]
    _remap_dict: dict[Tensor, Tensor]

    def remap_tensors(self, ts: NamedTensors) -> NamedTensors:
        return ts.remap(self._remap_dict)


def batch_serial_buffer(
    t: Tensor, steps: int = 1, rows: int = 1, shard_group: ReplicaGrouping | None = None
) -> RemoteBuffer:
    shards = shard_group.group_size if shard_group else 1
    return create_remote_buffer(t.spec, steps * rows, shard_group, shards)


def _remote(handles: _Handles) -> dict[Tensor, RemoteHandle]:
    """The handles that name a buffer. A tuple stands for one."""
    return {
        t: RemoteHandle(*handle) if isinstance(handle, (tuple, list)) else handle
        for t, handle in handles.items()
        if not isinstance(handle, (HostToDeviceStream, ReplicaGrouping))
    }


def _check(ir: popxl.Ir, rows: int, io_mode: str) -> None:
    if io_mode not in ("compute", "io", "io_overlapped"):
        raise ValueError(f"io_mode must be 'compute', 'io' or 'io_overlapped', not {io_mode!r}")
    if rows < 1:
        raise ValueError(f"rows must be at least 1, not {rows}")
    if io_mode != "compute" and ir._options.numIOTiles < 1:
        raise ValueError(f"io_mode {io_mode!r} needs IO tiles: set the option numIOTiles")


def batch_serialise(
    graph: GraphWithNamedArgs,
    steps: int,
    load_handles: _Handles,
    store_streams: _Handles,
    store_buffers: _Handles,
    seed_input: Tensor | None = None,
    rows: int = 1,
    io_mode: str = "io",
) -> BatchSerialResult:
    """Every `io_mode` gives the same values, so here all of them build the same loop."""
    inner, ir = graph.graph, graph.graph.ir
    _check(ir, rows, io_mode)
    sources, sinks = _remote(load_handles), _remote(store_buffers)
    seeds = [] if seed_input is None else [seed_input]
    passed = [t for t in inner.inputs if t not in load_handles and t not in seeds]

    def like(ts: list[Tensor]) -> dict[Tensor, Tensor]:
        by_ref = inner._by_ref_inputs
        return {t: popxl.graph_input(**t.spec, name=t.name, by_ref=t in by_ref) for t in ts}

    with ir.create_empty_graph(f"{inner.name}_step") as step, popxl.in_sequence():
        column = popxl.graph_input((), popxl.int32, "column")
        given = like(seeds + passed)
        place = popxl.graph_input((), popxl.int32, "row"), column, steps, rows
        popxl.graph_output(column + 1)
        for t in seeds:
            given[t], following = ops.split_random_seed(given[t])
            popxl.graph_output(following)
        for t in (t for t in inner.inputs if t in load_handles):
            given[t] = sources[t]._load(*place) if t in sources else ops.host_load(load_handles[t])
        call = graph.call_with_info(args=given)
        for t in dict.fromkeys(t for t in (*inner.inputs, *inner.outputs) if t not in sources):
            if t in store_streams:
                ops.host_store(store_streams[t], call.graph_to_parent(t))
            if t in sinks:
                sinks[t]._store(call.graph_to_parent(t), *place)

    with ir.create_empty_graph(f"{inner.name}_repeat_graph") as loop:
        row = popxl.graph_input((), popxl.int32, "batch_serial_loop_index")
        inputs = like(seeds + passed)
        ops.repeat(step, steps, popxl.constant(0, popxl.int32), *inputs.values(), row)

    stored = {t: sources.get(t, handle) for t, handle in sinks.items() if t in inner}
    return BatchSerialResult(GraphWithNamedArgs(loop, graph.args.remap(inputs)), stored, inputs)


def batch_serialise_fwd_and_grad(
    forward_graph: GraphWithNamedArgs,
    gradient_graph: GraphWithNamedArgs,
    named_inputs_for_grad_graph: NamedTensors,
    steps: int,
    load_handles: _Handles,
    store_streams: _Handles,
    store_buffers: _Handles,
    seed_input: Tensor | None = None,
    rows: int = 1,
    io_mode: str = "io",
) -> tuple[BatchSerialResult, BatchSerialResult]:
    """Activations pass through buffers. A grouping in `store_buffers` shards an activation."""
    info, sources, sinks = (
        gradient_graph.grad_graph_info,
        _remote(load_handles),
        _remote(store_buffers),
    )
    names = {t: name for name, t in named_inputs_for_grad_graph.to_dict().items()}
    named, loaded = {}, {}
    for t, (kind, forward) in zip(gradient_graph.graph.inputs, info.expected_inputs):
        if kind is ExpectedConnectionType.FwdGrad:
            if t not in load_handles:
                raise ValueError(f"The gradient {t} needs an entry in `load_handles`")
            loaded[t] = load_handles[t]
        elif forward in names:
            named[names[forward]] = t
        elif forward in sources:
            loaded[t] = sinks[forward] = sources[forward]
        else:
            if forward not in sinks:
                group = store_buffers.get(forward)
                buffer = batch_serial_buffer(forward, steps, rows, group)
                sinks[forward] = RemoteHandle(buffer, 0, group)
            loaded[t] = sinks[forward]
    gradient_graph.args = NamedTensors.from_dict({**named, **gradient_graph.args.to_dict()})
    stores = store_streams, sinks
    there = batch_serialise(forward_graph, steps, load_handles, *stores, seed_input, rows, io_mode)
    back = batch_serialise(gradient_graph, steps, loaded, *stores, None, rows, io_mode)
    back.graph.grad_graph_info = info
    return there, back
