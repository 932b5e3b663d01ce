"""Shows which replicas a grouping puts together."""

from __future__ import annotations

import popxl
from popxl import ops

from ipuverify._device.graphs.weights import Built, Outputs, grouping, per_group, zeros


def grouped_variables(
    *, columns: int, stride: int = 1, group_size: int = 1, assignment: list[int] | None = None
) -> Built:
    """Streams out a variable on a grouping and one on its transpose, and both assignments."""
    ir = popxl.gcg().ir
    if assignment is None:
        group = grouping(stride, group_size)
    else:
        group = ir.replica_grouping_from_assignments(assignment)
    both = {"values": group, "transposed": group.transpose()}
    variables = {
        name: popxl.variable(zeros(each, [columns], popxl.int32), name=name, replica_grouping=each)
        for name, each in both.items()
    }
    outputs = {
        "held": ops.concat([variable.reshape((1, columns)) for variable in variables.values()]),
        "assignments": popxl.constant([each.assignment for each in both.values()], popxl.int32),
    }
    return outputs, lambda weights: {v: per_group(weights[name]) for name, v in variables.items()}


def mesh_groups(x: popxl.Tensor, *, shards: int, hidden_shards: int) -> Outputs:
    """Gathers x over each communicating group of 2D tensor parallelism by data parallelism."""
    whole_layer = grouping(1, shards * hidden_shards)
    groups = {
        "outer": grouping(hidden_shards, shards),
        "inner": grouping(1, hidden_shards),
        "layer": whole_layer,
        "data": whole_layer.transpose(),
    }
    return {
        name: ops.collectives.replicated_all_gather(x, group=group, output_shape="new_axis")
        for name, group in groups.items()
    }
