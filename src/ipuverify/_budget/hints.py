"""Which argument of `compare` mends a result of the wrong shape or dtype. Empty if none does."""

import math

import torch

from ipuverify._budget.formats import GRAPH_INTEGERS, name_of

Shape = tuple[int, ...]


def shape_hint(actual: Shape, expected: Shape, replica_axis: int | None) -> str:
    if replica_axis is not None and actual == expected:
        return "actual has no axis of replicas, so leave out replica_axis"
    for axis in range(len(actual)):
        if actual[:axis] + actual[axis + 1 :] == expected:
            return f"if axis {axis} holds a copy for each replica, pass replica_axis={axis}"
    size = math.prod(expected)
    if replica_axis is None and math.prod(actual) == size:
        return f"if the elements are in the same order, reshape actual to {expected}"
    if actual and math.prod(actual[1:]) == size:
        shape = (actual[0], *expected)
        return f"if axis 0 holds the replicas, reshape actual to {shape} and pass replica_axis=0"
    return ""


def dtype_hint(actual: torch.dtype, expected: torch.dtype) -> str:
    if actual in GRAPH_INTEGERS and expected == torch.int64:
        return "to let a graph's integers stand for int64, pass its float dtype as dtype="
    if actual not in (torch.float16, torch.bfloat16, torch.float32):
        return ""
    if not expected.is_floating_point or actual.itemsize > expected.itemsize:
        return ""
    return f"if the reference stands for a {name_of(actual)} graph, pass dtype={name_of(actual)!r}"
