"""Standard nodes. Each runs alone on ONNX Runtime, with float32 in the place of float16, and its
result is then stored as an IPU stores it. The few that an IPU rounds inside use the op table.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Mapping, Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from .. import SdkError
from ..arithmetic import FLOAT, HALF, widen
from ..ops import OPS, Call, Op, Spec
from ..ops.table import same
from .settings import SessionChoices

_EXACT_NAMES = """
    Abs And ArgMax ArgMin Ceil Clip Concat Constant ConstantOfShape Equal Expand Flatten Floor
    Gather Greater Identity Less Max Min Neg Not Or Pad ReduceMax ReduceMin Relu Reshape Shape Sign
    Slice Split Squeeze Tile Transpose Unsqueeze Where
"""
_ROUNDED_NAMES = """
    Add Cast Cos Div Erf Exp Log MatMul Mul Pow Reciprocal ReduceMean ReduceSum ReduceSumSquare
    Sigmoid Sin Softmax Sqrt Sub Tanh
"""
_EXACT, _ROUNDED = frozenset(_EXACT_NAMES.split()), frozenset(_ROUNDED_NAMES.split())


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in values.items()
    }


def spec_of(declared: onnx.TypeProto, what: str) -> Spec:
    tensor = declared.tensor_type
    if not tensor.HasField("shape") or not all(d.HasField("dim_value") for d in tensor.shape.dim):
        raise SdkError(f"{what} has no static shape, which an IPU needs")
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    if dtype.kind not in "biuf" or dtype.name == "bfloat16":
        raise SdkError(f"{what} is {dtype}, which an IPU does not have")
    return Spec(tuple(dim.dim_value for dim in tensor.shape.dim), dtype)


def _type_of(shape: Sequence[int] | None, dtype: np.dtype) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)


def infer(
    node: onnx.NodeProto, opset: int, specs: Mapping[str, Spec], constants: Mapping[str, np.ndarray]
) -> list[Spec]:
    """The node's outputs, by ONNX's own rules."""
    if node.domain not in ("", "ai.onnx") or node.op_type not in _EXACT | _ROUNDED:
        raise SdkError(f"the emulator has no such op in the domain {node.domain or 'ai.onnx'!r}")
    types = {name: _type_of(*specs[name][:2]) for name in node.input if name}
    # Only integers can decide a shape.
    known = [name for name in types if name in constants and constants[name].dtype.kind == "i"]
    data = {name: numpy_helper.from_array(constants[name]) for name in known}
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise SdkError(" ".join(str(error).split())) from None
    return [spec_of(found.get(name, onnx.TypeProto()), "its output") for name in node.output]


def lower(
    node: onnx.NodeProto,
    opset: int,
    inputs: Sequence[Spec],
    outputs: Sequence[Spec],
    settings: SessionChoices,
) -> tuple[str, dict[str, Any]]:
    """The entry of the op table that computes the node, and its attributes."""
    op_type, attributes, half = node.op_type, attributes_of(node), outputs[0].dtype == HALF
    if op_type == "Constant":
        return "", {"value": numpy_helper.to_array(attributes["value"])}
    if op_type == "MatMul" and settings.partials_of(attributes) == HALF and half:
        return "matmul", {"partials": HALF}
    if op_type == "ReduceMean" and half:
        rank = len(inputs[0].shape)
        axes = tuple(axis % rank for axis in attributes.get("axes", range(rank)))
        return "mean", {"axes": axes, "keepdims": bool(attributes.get("keepdims", 1))}
    if op_type == "Softmax" and half:
        return "onnx_softmax", {"axis": attributes.get("axis", 1)}
    bare = helper.make_node(
        op_type,
        [name and f"in{i}" for i, name in enumerate(node.input)],
        [f"out{i}" for i in range(len(outputs))],
    )
    if op_type == "Cast" and half:
        bare.attribute.append(helper.make_attribute("to", onnx.TensorProto.FLOAT))
    else:
        bare.attribute.extend(each for each in node.attribute if not each.name.startswith("__"))
    dtypes = tuple(FLOAT if spec.dtype == HALF else spec.dtype for spec in inputs)
    session = _session(bare.SerializeToString(), opset, dtypes)
    exact = op_type in _EXACT or (op_type == "Cast" and inputs[0].dtype == outputs[0].dtype)
    names = [name for name in bare.input if name]
    return "onnx_exact" if exact else "onnx_rounded", {"session": session, "names": names}


@functools.lru_cache(maxsize=256)
def _session(node_bytes: bytes, opset: int, dtypes: tuple[np.dtype, ...]) -> Any:
    """Shapes are left open, so that one session serves every node of its kind."""
    node = onnx.NodeProto.FromString(node_bytes)
    inputs = zip(filter(None, node.input), dtypes)
    graph = helper.make_graph(
        [node],
        node.op_type,
        [helper.make_value_info(name, _type_of(None, dtype)) for name, dtype in inputs],
        [helper.make_empty_tensor_value_info(name) for name in node.output],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=6)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # An arena would keep the largest tensor's memory for as long as the session is cached.
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
    except Exception as error:  # its errors share no narrower base
        raise SdkError(f"ONNX Runtime cannot run it: {error}") from None


def _exact(c: Call, *arrays: np.ndarray, session: Any, names: list[str]) -> list[np.ndarray]:
    feeds = (
        {name: np.asarray(x[row % len(x), ...], order="C") for name, x in zip(names, arrays)}
        for row in range(max(map(len, arrays)))
    )
    try:
        results = [session.run(None, feed) for feed in feeds]
    except Exception as error:
        raise SdkError(f"ONNX Runtime cannot run it: {error}") from None
    stacks = map(np.stack, zip(*results))
    return [widen(x) if x.dtype == HALF else x for x in stacks]


def _rounded(c: Call, *arrays: np.ndarray, **attributes: Any) -> list[np.ndarray]:
    return [c.round(x) for x in _exact(c, *arrays, **attributes)]


def _softmax(c: Call, x: np.ndarray, axis: int) -> np.ndarray:
    """Before opset 13 it spans every axis from `axis` on."""
    rows = x.reshape(len(x), -1, math.prod(c.out.shape[axis:]))
    return OPS["softmax"].compute(c, rows, axis=1).reshape(x.shape)


# `infer` stands in for their shape rules.
OPS.update(
    onnx_exact=Op(same, _exact, kind="exact"),
    onnx_rounded=Op(same, _rounded),
    onnx_softmax=Op(same, _softmax),
)
