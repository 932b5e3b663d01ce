"""An ONNX file, checked and loaded, and the facts about its graph that the job needs."""

import graphlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import external_data_helper, numpy_helper
from torch import Tensor

from ipuverify._device.onnx_protos import names_used, read_by, subgraphs
from ipuverify._errors import UsageError
from ipuverify._jobs.onnx.reading import to_tensor

# PopART implements these versions of the standard domain.
_DEVICE_OPSETS = range(6, 12)
CONSTANTS = ("Constant", "ConstantOfShape")
# PopART works these out as it loads the model.
NEVER_RUN = (*CONSTANTS, "Shape", "Size")
# These only move or pick values.
MOVERS = frozenset(
    """Concat DynamicSlice DynamicUpdate Expand Flatten Gather GatherElements GatherND Identity Pad
    Remap Reshape Slice Split Squeeze Tile Transpose Unsqueeze Where WhereV2""".split()
)
_TYPE_NAMES = {number: name.lower() for name, number in onnx.TensorProto.DataType.items() if number}
# Those of ONNX 1.6, less strings, complex numbers and bfloat16.
_DEVICE_TYPES = set(range(1, onnx.TensorProto.COMPLEX64)) - {onnx.TensorProto.STRING}


@dataclass(frozen=True)
class LoadedFile:
    """`weights` has the data of the main graph's initializers, which `model` no longer holds.

    `nodes` are those on which a result depends, in their order.
    """

    path: Path
    model: onnx.ModelProto
    weights: dict[str, np.ndarray]
    nodes: list[onnx.NodeProto]

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        return [info for info in self.model.graph.input if info.name not in self.weights]

    @property
    def results(self) -> list[str]:
        return [info.name for info in self.model.graph.output]

    @cached_property
    def makers(self) -> dict[str, onnx.NodeProto]:
        """The node that makes each tensor."""
        return {name: node for node in self.nodes for name in node.output if name}

    @cached_property
    def varying(self) -> set[str]:
        """The tensors that depend on the inputs' values."""
        names = {info.name for info in self.inputs}
        for node in self.nodes:
            if node.op_type not in NEVER_RUN and names.intersection(read_by(node)):
                names.update(node.output)
        return names

    def weight_tensors(self) -> dict[str, Tensor]:
        return {name: to_tensor(array) for name, array in self.weights.items()}

    def require_runnable(self) -> None:
        """Refuses an opset or a type that PopART lacks."""
        for entry in self.model.opset_import:
            if entry.domain in ("", "ai.onnx") and entry.version not in _DEVICE_OPSETS:
                raise UsageError(
                    f"{self.path} is of opset {entry.version}, and PopART takes "
                    f"{_DEVICE_OPSETS[0]} to {_DEVICE_OPSETS[-1]}: convert it with poprt, and "
                    "name this file with --against"
                )
        graph = self.model.graph
        types = {each.name: each.data_type for each in graph.initializer}
        types |= {info.name: info.type.tensor_type.elem_type for info in graph.input}
        for name, element in types.items():
            if element not in _DEVICE_TYPES:
                kind = _TYPE_NAMES.get(element, "of an unknown type")
                raise UsageError(f"{self.path}: {name!r} is {kind}, which an IPU does not have")


def with_inner_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from with_inner_nodes(inner)


def load_file(path: Path) -> LoadedFile:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        raise UsageError(f"{path} is damaged, or is not an ONNX model") from None
    if not model.graph.output or not model.opset_import:
        raise UsageError(f"{path} is damaged, or is not an ONNX model: it has no outputs or opset")
    try:
        external_data_helper.load_external_data_for_model(model, str(path.parent))
        weights = {
            each.name: np.array(numpy_helper.to_array(each)) for each in model.graph.initializer
        }
    except (OSError, KeyError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise UsageError(
            f"cannot read the weights of {path}: {' '.join(str(error).split())}"
        ) from None
    for each in model.graph.initializer:
        each.CopyFrom(onnx.TensorProto(name=each.name, dims=each.dims, data_type=each.data_type))
    # A message keeps the memory of all that it has held, so only a copy frees the weights'.
    model = onnx.ModelProto.FromString(model.SerializeToString())
    _drop_unread_masks(model.graph)
    return LoadedFile(path, model, weights, _needed(path, model.graph))


def _drop_unread_masks(graph: onnx.GraphProto) -> None:
    """Before opset 12, a dropout's mask has no defined value outside training."""
    used = names_used(graph)
    for node in graph.node:
        if node.op_type == "Dropout" and used.isdisjoint(node.output[1:]):
            del node.output[1:]


def _needed(path: Path, graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """In the file's order, but each after its inputs: some converters put their casts last."""
    nodes = list(graph.node)
    places = {name: place for place, node in enumerate(nodes) for name in node.output}
    given = {info.name for info in graph.input} | {each.name for each in graph.initializer}
    before: dict[int, list[int]] = {}
    pending = [info.name for info in graph.output]
    while pending:
        name = pending.pop()
        if name not in places and name not in given:
            raise UsageError(f"{path} is damaged: no node makes {name!r}")
        if name in places and places[name] not in before:
            names = read_by(nodes[places[name]])
            before[places[name]] = [places[each] for each in names if each in places]
            pending += names
    sorter = graphlib.TopologicalSorter(before)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        raise UsageError(f"{path} is damaged: its nodes form a cycle") from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], reverse=True)
        ordered.append(nodes[ready[-1]])
        sorter.done(ready.pop())
    return ordered
