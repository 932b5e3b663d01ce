"""A program: its graphs, options and replication."""

from __future__ import annotations

import inspect
import itertools
from typing import TYPE_CHECKING, Any, Callable, Iterable, List, Sequence, Tuple

from ipuverify._device.emulator.unimplemented import missing

from ._native import NativeIr
from .graph import Graph
from .module import Module
from .replica_grouping import ReplicaGrouping
from .tensor import Tensor, TensorByRef, TensorSpec, graph_input, graph_output

if TYPE_CHECKING:
    from .remote_buffer import RemoteBuffer
    from .streams import DeviceToHostStream, HostToDeviceStream

_IDS = itertools.count()
_BY_REF_SEQUENCES = (List[TensorByRef], Tuple[TensorByRef])


def _traced(parameter: inspect.Parameter, value: Any) -> Any:
    """The argument with every tensor in it replaced by a new input of the current graph."""

    def as_input(name: str, t: Tensor | TensorSpec, by_ref: bool) -> Tensor:
        return graph_input(t.shape, t.dtype, name, by_ref, t.meta_shape)

    by_ref = parameter.annotation is TensorByRef
    if isinstance(value, (Tensor, TensorSpec)):
        return as_input(parameter.name, value, by_ref)
    if parameter.kind is parameter.VAR_KEYWORD:
        items = value
    elif isinstance(value, (tuple, list)):
        items = {f"{parameter.name}_{i}": item for i, item in enumerate(value)}
        if parameter.kind is not parameter.VAR_POSITIONAL:
            by_ref = parameter.annotation in _BY_REF_SEQUENCES
    else:
        return value
    tensors = [isinstance(item, (Tensor, TensorSpec)) for item in items.values()]
    if not any(tensors):
        return value
    if not all(tensors):
        raise TypeError(
            f"A {type(value)} argument can't contain a mixture of Tensors and other types. "
            f"Arg name: {parameter.name}."
        )
    inputs = {name: as_input(name, item, by_ref) for name, item in items.items()}
    return inputs if isinstance(value, dict) else list(inputs.values())


class Ir:
    dot_checkpoint = missing("popxl.Ir.dot_checkpoint")

    def __init__(self, replication: int | str = 1) -> None:
        self._id = next(_IDS)
        self._graphs: list[Graph] = []
        self._pb_ir = NativeIr(self._graphs)
        self._options = self._pb_ir.getSessionOptions()
        self._buffers: list[RemoteBuffer] = []
        self._counter = itertools.count()
        self._prepared = False
        self.num_host_transfers = 1
        if replication != "popdist":  # outside poprun, popdist asks for one replica
            self.replication_factor = int(replication)
        Graph._create(self, "")

    @property
    def id(self) -> int:
        return self._id

    @property
    def main_graph(self) -> Graph:
        return self._graphs[0]

    @property
    def replication_factor(self) -> int:
        return self._options.getGlobalReplicationFactor()

    @replication_factor.setter
    def replication_factor(self, value: int) -> None:
        if self._prepared:
            raise RuntimeError(f"{self} already has a session, so its replication cannot change.")
        if value > 1:
            self._options.enableReplicatedGraphs = True
        self._options.replicatedGraphCount = value

    @property
    def instance_replication_factor(self) -> int:
        return self._options.replicatedGraphCount

    def create_empty_graph(self, name: str | None = None) -> Graph:
        name = (name or "graph").replace(".<locals>", "")
        return Graph._create(self, f"{name}_subgraph({len(self._graphs) - 1})")

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        """Trace `fn` once. Tensor arguments become inputs; everything else is baked in."""
        named: Any = type(fn) if isinstance(fn, Module) else fn
        if not callable(fn) or not hasattr(named, "__qualname__"):
            raise TypeError("Callable `fn` must be either a function or a popxl.Module")
        signature = inspect.signature(fn.build if isinstance(fn, Module) else fn)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ValueError(
                f"The arguments do not match the signature of `fn`: {error}"
            ) from error
        bound.apply_defaults()
        with self.create_empty_graph(named.__qualname__) as graph:
            for name, value in bound.arguments.items():
                bound.arguments[name] = _traced(signature.parameters[name], value)
            result = fn(*bound.args, **bound.kwargs)
            outputs = [] if result is None else result
            outputs = list(outputs) if isinstance(outputs, Iterable) else [outputs]
            if not all(isinstance(t, Tensor) for t in outputs):
                raise ValueError(f"Output of subgraph must be None or Tensors, not {result!r}")
            for t in outputs:
                graph_output(t)
        return graph

    def _streams(self, op: str) -> set[Any]:
        graphs = self.main_graph._reachable() if self._prepared else self._graphs
        return {n.attributes["stream"] for graph in graphs for n in graph._nodes if n.op == op}

    def get_all_d2h_streams(self) -> set[DeviceToHostStream]:
        return self._streams("host_store")

    def get_all_h2d_streams(self) -> set[HostToDeviceStream]:
        return self._streams("host_load")

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        return ReplicaGrouping._from_params(self, stride, group_size)

    def replica_grouping_from_assignments(self, assignment: Sequence[int]) -> ReplicaGrouping:
        return ReplicaGrouping._from_assignment(self, assignment)

    def __eq__(self, value: object) -> bool:
        if not isinstance(value, Ir):
            raise TypeError(f"Value must be of type popxl.Ir, not {type(value)}.")
        return self is value

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Ir[id={self.id}]"
