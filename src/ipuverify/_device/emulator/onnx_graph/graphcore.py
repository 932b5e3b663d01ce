"""Nodes of the `ai.graphcore` domain: what each refuses, and which op of the table computes it."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Dict, Sequence, Tuple

import onnx

from .. import SdkError, fp8
from ..arithmetic import HALF
from ..ops import Spec
from ..ops.collectives import Group
from . import kernels  # noqa: F401  (fills the op table)
from .settings import SessionChoices
from .standard import attributes_of

DOMAIN = "ai.graphcore"
Lowered = Tuple[str, Dict[str, Any]]

_FLOATS = ("float16", "float32")
_NUMBERS = (*_FLOATS, "int32", "uint32")
_FORMATS = {"F143": fp8.F143, "F152": fp8.F152}
# PopART's CollectiveOperator. The logical ones need booleans, which the op does not take.
_OPERATORS = {0: "add", 1: "mean", 2: "mul", 3: "min", 4: "max", 7: "square_add", 8: "local"}


class _Node:
    """Like the real ops, it ignores attributes that nothing asks for."""

    def __init__(self, node: onnx.NodeProto, settings: SessionChoices) -> None:
        self.attributes, self.settings = attributes_of(node), settings

    def get(self, name: str, kind: type, default: Any = None) -> Any:
        value = self.attributes.get(name, default)
        _require(value is not None, f"the attribute {name} is required")
        _require(isinstance(value, kind), f"{name} is {value!r}, but must be {kind.__name__}")
        return value

    def fp8_format(self, name: str) -> Any:
        value = self.get(name, str, "F143")
        _require(value in _FORMATS, f"{name} is {value!r}, but must be F143 or F152")
        return _FORMATS[value]

    def group(self) -> Group:
        count = self.settings.replicas
        _require(
            "__collectiveCommGroup" not in self.attributes,
            "__collectiveCommGroup is not emulated; use __collectiveReplicaGrouping",
        )
        given = self.get("__collectiveReplicaGrouping", list, []) or [count, 1, count]
        whole = len(given) == 3 and all(isinstance(n, int) and n > 0 for n in given)
        _require(
            whole and given[0] == count and count % (given[1] * given[2]) == 0,
            f"{given} is not the [replicas, stride, group size] of a grouping of {count} replicas",
        )
        return Group(*given[1:])


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise SdkError(message)


def _typed(name: str, spec: Spec, *dtypes: str) -> None:
    _require(spec.dtype.name in dtypes, f"{name} is {spec.dtype}, not {' or '.join(dtypes)}")


def _exponent(name: str, spec: Spec) -> None:
    _typed(name, spec, "int32")
    _require(spec.shape == (1,), f"{name} has shape {spec.shape}, not (1,)")


def _remap(node: _Node, x: Spec) -> Lowered:
    return "identity", {}


def _swish(node: _Node, x: Spec) -> Lowered:
    _typed("the input", x, *_FLOATS)
    return "swish", {}


def _softmax(node: _Node, x: Spec) -> Lowered:
    _typed("the input", x, *_FLOATS)
    rank, axis = len(x.shape), node.get("axis", int, 0)
    _require(rank >= 2, f"the input has rank {rank}, but needs 2 or more")
    _require(axis in (-1, rank - 1), f"axis is {axis}, but must be the last: -1 or {rank - 1}")
    if node.get("stable_mode", int, 0):
        return "softmax", {"axis": rank - 1}
    return "unstable_softmax", {}


def _norm_ce(node: _Node, x: Spec, gamma: Spec, beta: Spec) -> Lowered:
    width = x.shape[-1] if x.shape else 1
    for name, spec in (("the input", x), ("gamma", gamma), ("beta", beta)):
        _typed(name, spec, "float16")
    _require(
        width % 4 == 0 and 0 < width < 8192,
        f"the width is {width}, but must be a multiple of 4 below 8192",
    )
    _require(gamma.size == beta.size == width, f"gamma and beta must each have {width} elements")
    groups, rows = node.get("num_groups", int), x.size // width
    _require(groups == rows, f"num_groups is {groups}, but must be the number of rows, {rows}")
    _require(not node.get("stable_algo", int), "stable_algo must be 0")
    return "norm_ce", {"eps": node.get("epsilon", float, 1e-5)}


def _kv_cache(node: _Node, step: Spec, update: Spec) -> Lowered:
    """The real op leaves these sizes unchecked, and fails later or copies the wrong entries."""
    _typed("the step", step, "int32")
    _typed("the update", update, *_FLOATS)
    _require(step.size == 1, f"the step has shape {step.shape}, but must be a scalar")
    _require(not node.get("fp8", int, 0), "a cache in fp8 is not emulated")
    axis, rank = node.get("sequence_axis", int, 0), len(update.shape)
    _require(0 <= axis < rank, f"sequence_axis is {axis}, but must be from 0 to {rank - 1}")
    slots, length = node.get("max_len", int, 0), node.get("step_len", int, 1)
    given = update.shape[axis]
    _require(given == length, f"step_len is {length}, but the update's length is {given}")
    _require(length <= slots, f"step_len is {length}, which is more than max_len, {slots}")
    return "kv_cache", {"axis": axis, "slots": slots}


def _int4_to_half(node: _Node, packed: Spec, scale: Spec, hint: Spec | None = None) -> Lowered:
    _typed("the input", packed, "int8")
    _typed("the scale", scale, "float16")
    axis = node.get("axis", int, 0)
    _require(axis in (0, 1), f"axis is {axis}, but must be 0 or 1")
    _require(len(packed.shape) == 2, f"the input has rank {len(packed.shape)}, not 2")
    columns = packed.shape[1 - axis]
    _require(scale.shape == (columns,), f"the scale has shape {scale.shape}, not {(columns,)}")
    _require(
        axis == 0 or (hint is not None and len(hint.shape) >= 2),
        "axis 1 needs a third input, of rank 2 or more",
    )
    return "int4_to_half", {"axis": axis}


def _cast_to_fp8(node: _Node, x: Spec, scale: Spec) -> Lowered:
    _typed("the input", x, "float16")
    _exponent("the scale", scale)
    return "cast_to_codes", {"dtype": node.fp8_format("fp8Format")}


def _fp8_matmul(node: _Node, a: Spec, b: Spec, a_scale: Spec, b_scale: Spec) -> Lowered:
    _typed("the left side", a, "uint8", "float16")
    _typed("the right side", b, "uint8")
    _exponent("the left scale", a_scale)
    _exponent("the right scale", b_scale)
    formats = node.fp8_format("fp8FormatLHS"), node.fp8_format("fp8FormatRHS")
    asked = node.settings.partials_of(node.attributes)
    # Whatever the op asks for, poplibs gives two fp8 operands half partials.
    return "matmul_of_codes", {"formats": formats, "partials": asked if a.dtype == HALF else HALF}


def _all_gather(node: _Node, x: Spec) -> Lowered:
    _typed("the input", x, *_NUMBERS)
    group = node.group()
    return "all_gather", {"group": group, "shape": (group.size * x.size,)}


def _all_reduce(node: _Node, x: Spec) -> Lowered:
    _typed("the input", x, *_NUMBERS)
    number, group = node.get("__collectiveOperator", int, 0), node.group()
    _require(number in _OPERATORS, f"{x.dtype} has no collective operator {number}")
    if _OPERATORS[number] == "local":
        return "identity", {}
    if _OPERATORS[number] == "mul":
        return "all_reduce_product", {"group": group}
    return "all_reduce", {"operator": _OPERATORS[number], "group": group}


_LOWERINGS: dict[str, Callable[..., Lowered]] = {
    "CastToUint8WithoutShapeInfer": _cast_to_fp8,
    "FP8MatMulWithoutShapeInfer": _fp8_matmul,
    "Int4ToHalf": _int4_to_half,
    "KVCache": _kv_cache,
    "NormCE": _norm_ce,
    "Remap": _remap,
    "ReplicatedAllGather": _all_gather,
    "ReplicatedAllReduce": _all_reduce,
    "SoftmaxV3": _softmax,
    "Swish": _swish,
}
_SIGNATURES = {name: inspect.signature(lowering) for name, lowering in _LOWERINGS.items()}


def lower(node: onnx.NodeProto, inputs: Sequence[Spec], settings: SessionChoices) -> Lowered:
    """The entry of the op table that computes the node, and its attributes."""
    _require(node.op_type in _LOWERINGS, f"the emulator has no such op in the domain {DOMAIN!r}")
    _require(len(node.output) == 1, f"it has one output, not {len(node.output)}")
    signature = _SIGNATURES[node.op_type]
    try:
        signature.bind(node, *inputs)
    except TypeError:
        wanted = len(signature.parameters) - 1
        raise SdkError(f"it has {len(inputs)} inputs, but takes {wanted}") from None
    return _LOWERINGS[node.op_type](_Node(node, settings), *inputs)
