"""What the reading of an op is given, and the table of those readings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx
import torch
from torch import Tensor

GRAPHCORE = "ai.graphcore"


@dataclass(frozen=True)
class NodeCall:
    """One use of an op."""

    path: tuple[onnx.NodeProto, ...]  # from the main graph, through subgraphs and functions, to it
    attributes: Mapping[str, Any]
    opset: int
    memory: dict[str, Tensor]  # lasts from one run of the node to the next
    precision: torch.dtype | None = None  # overrules every float type that the node names

    @property
    def outputs(self) -> int:
        return len(self.path[-1].output)

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def listed(self, name: str, given: Tensor | None) -> list[int] | None:
        """A list that older opsets give as an attribute, and newer ones as an input."""
        return self.get(name) if given is None else given.flatten().tolist()

    def dtype(self, element: int) -> torch.dtype:
        """The type that an ONNX element type is read as."""
        dtype = to_tensor(np.empty(0, onnx.helper.tensor_dtype_to_np_dtype(element))).dtype
        return self.precision if self.precision and dtype.is_floating_point else dtype


# Each takes a NodeCall and then the inputs, with None for one that is left out.
# A tuple is several outputs, and a list is one of ONNX's sequences.
Op = Callable[..., Tensor | Sequence[Tensor]]
Registered = TypeVar("Registered", bound=Op)
OPS: dict[tuple[str, str], Op] = {}
# Ops that are spelt out in others. Each takes the same arguments as an Op.
DEFINITIONS: dict[tuple[str, str], Callable[..., onnx.FunctionProto]] = {}


def op(*names: str, domain: str = "") -> Callable[[Registered], Registered]:
    def register(function: Registered) -> Registered:
        OPS.update({(domain, name): function for name in names})
        return function

    return register


def plain(functions: Mapping[str, Callable[..., Tensor]], domain: str = "") -> None:
    """Registers ops that have no attributes."""
    for name, function in functions.items():
        op(name, domain=domain)(lambda node, *inputs, function=function: function(*inputs))


def to_tensor(array: np.ndarray) -> Tensor:
    """Integers of 32 bits and more all become int64, since PopART mixes them and torch does not."""
    if array.dtype.kind in "iu" and array.itemsize >= 4:
        array = array.astype(np.int64)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def describe(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or next(iter(node.output), '')!r}"
