"""Shows which replicas a grouping puts together."""

from __future__ import annotations

import numpy as np
import popxl
from popxl import ops

from ipuverify._graphs.weights import Built, Outputs, grouping, per_group


def grouped_variables(
    *, columns: int, stride: int = 1, group_size: int = 1, assignment: list[int] | None = None
) -> Built:
    """Streams out a variable on a grouping and one on its transpose, and both assignments."""
    ir = popxl.gcg().ir
    if assignment is None:
        group = grouping(stride, group_size)
    else:
        group = ir.replica_grouping_from_assignments(assignment)
    outputs, variables = {}, {}
    for name, holders in (("values", group), ("transposed", group.transpose())):
        blank = per_group(np.zeros((holders.num_groups, columns), np.int32))
        variables[name] = popxl.variable(blank, name=name, replica_grouping=holders)
        outputs[f"{name}_held"] = variables[name] + 0
        outputs[f"{name}_groups"] = popxl.constant(holders.assignment, popxl.int32)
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
