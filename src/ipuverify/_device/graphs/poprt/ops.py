"""One graph for each op of the `ai.graphcore` domain."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ipuverify._device.graphs.poprt.builder import DOMAIN, Built, Graph
from ipuverify._errors import require_choice

# PopART's CollectiveOperator, less the logical ones: the op takes no booleans.
_OPERATORS = {"add": 0, "mean": 1, "mul": 2, "min": 3, "max": 4, "square_add": 7}


def custom(graph: Graph, op_type: str, *inputs: str, **attributes: Any) -> str:
    return graph.customOp(op_type, 1, DOMAIN, inputs, attributes)[0]


def part(graph: Graph, x: str, axis: int, start: int, end: int) -> str:
    """From `start` up to `end` along one axis."""
    bounds = (start, end, axis % len(graph.shape(x)))
    return graph.op("Slice", x, *(graph.constant([each], np.int64) for each in bounds))


def _grouping(graph: Graph, stride: int, group_size: int) -> dict[str, Any]:
    """Without the attribute, which is how PopTransformer writes them, all replicas take part."""
    if group_size == graph.replicas:
        return {}
    return {"__collectiveReplicaGrouping": [graph.replicas, stride, group_size]}


def all_reduce(graph: Graph, x: str, *, stride: int, group_size: int, operator: str = "add") -> str:
    require_choice("the operator of ReplicatedAllReduce", operator, _OPERATORS)
    attributes = {"__collectiveOperator": _OPERATORS[operator]}
    attributes.update(_grouping(graph, stride, group_size))
    return custom(graph, "ReplicatedAllReduce", x, **attributes)


def all_gather(
    graph: Graph, x: str, *, stride: int, group_size: int, mode: str = "new_axis", axis: int = 0
) -> str:
    """The op's result is flat. Any other arrangement is the caller's work."""
    flat = custom(graph, "ReplicatedAllGather", x, **_grouping(graph, stride, group_size))
    if mode == "flat":
        return flat
    shape = list(graph.shape(x))
    axis %= len(shape) + (mode == "new_axis")
    order = list(range(1, len(shape) + 1))
    order.insert(axis, 0)
    stacked = graph.op("Transpose", graph.reshape(flat, [group_size, *shape]), perm=order)
    if mode == "new_axis":
        return stacked
    shape[axis] *= group_size
    return graph.reshape(stacked, shape)


def norm_ce(graph: Graph, x: str, *, eps: float) -> Built:
    *rows, hidden = graph.shape(x)
    gain, bias = (graph.variable(name, [hidden], np.float16) for name in ("gain", "bias"))
    settings = {"epsilon": float(eps), "num_groups": math.prod(rows), "stable_algo": 0}
    y = custom(graph, "NormCE", x, gain, bias, **settings)
    return {"y": y}, lambda weights: {gain: weights["gain"], bias: weights["bias"]}


def softmax(graph: Graph, x: str, *, stable: bool) -> str:
    return custom(graph, "SoftmaxV3", x, axis=-1, stable_mode=int(stable))


def remap(graph: Graph, x: str, *, after_matmul: bool) -> str:
    layout = {"fwd_after_matmul": int(after_matmul), "bwd_after_matmul": 0, "debug_str": "remap"}
    for way in ("fwd", "bwd"):
        layout.update({f"{way}_grain_size": 8, f"{way}_clone_layout": 0})
    return custom(graph, "Remap", x, **layout)


def kv_cache(graph: Graph, step: str, update: str, *, slots: int, axis: int) -> str:
    sizes = {"max_len": slots, "step_len": graph.shape(update)[axis], "sequence_axis": axis}
    return custom(graph, "KVCache", step, update, fp8=0, **sizes)


def int4_to_half(graph: Graph, packed: str, scale: str, *, axis: int) -> str:
    # The third input only hints at the layout: it stands for the left side of the next matmul.
    hint = graph.constant(np.zeros((1, 2 * graph.shape(packed)[axis])), np.float16)
    return custom(graph, "Int4ToHalf", packed, scale, hint, axis=axis, remap=1)


def fp8_cast(graph: Graph, x: str, *, fp8_format: str, scale: int) -> str:
    """The codes of x / 2**scale."""
    exponent = graph.constant([scale], np.int32)
    return custom(graph, "CastToUint8WithoutShapeInfer", x, exponent, fp8Format=fp8_format)


def fp8_product(
    graph: Graph, a: str, b: str, formats: tuple[str, str], scales: tuple[int, int]
) -> str:
    """`b` is codes, and `a` codes or float16. A code stands for its value times 2**scale."""
    exponents = [graph.constant([scale], np.int32) for scale in scales]
    named = dict(zip(("fp8FormatLHS", "fp8FormatRHS"), formats))
    return custom(graph, "FP8MatMulWithoutShapeInfer", a, b, *exponents, **named)


def fp8_matmul(
    graph: Graph,
    x: str,
    *,
    x_format: str = "half",
    x_scale: int = 0,
    w_format: str,
    w_scale: int,
    columns: int,
) -> Built:
    """With the `x_format` "half", only the weight is in fp8."""
    w = graph.variable("w", [graph.shape(x)[-1], columns], np.uint8)
    if x_format == "half":
        x_format = "F143"
    else:
        x = fp8_cast(graph, x, fp8_format=x_format, scale=x_scale)
    y = fp8_product(graph, x, w, (x_format, w_format), (x_scale, w_scale))
    return {"y": y}, lambda weights: {w: weights["w_codes"].T}
