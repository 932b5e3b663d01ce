"""Which replicas a grouping puts together, seen through variables and through gathers."""

import torch
from torch import Tensor

from ipuverify._spec.layer import Layer, Operand
from ipuverify._spec.placement import Split
from ipuverify.references import groupings

MESH_AXES = ("data_parallel", "shards", "hidden_shards")


def _grouped(
    values: Tensor,
    transposed: Tensor,
    replicas: int,
    group_size: int,
    stride: int = 1,
    assignment: list[int] | None = None,
) -> tuple[Tensor, Tensor]:
    groups = assignment or groupings.assignment(replicas, stride, group_size)
    positions = groupings.transpose(groups)
    held = torch.stack([values[groups], transposed[positions]], 1)
    return held, torch.tensor([groups, positions], dtype=torch.int32)


GROUPING = Layer(
    "grouping",
    reference=_grouped,
    operands=lambda replicas, group_size, columns: {
        "values": Operand((replicas // group_size, columns), "variable"),
        "transposed": Operand((group_size, columns), "variable"),
    },
    graphs={"popxl": "ipuverify._device.graphs.groupings:grouped_variables"},
    outputs={"held": Split("replica", stacked=1), "assignments": Split()},
    dtypes=("int32",),
    mesh=lambda replicas: {"replica": replicas},
)


def mesh_2d(data_parallel: int = 1, shards: int = 1, hidden_shards: int = 1) -> dict[str, int]:
    return dict(zip(MESH_AXES, (data_parallel, shards, hidden_shards), strict=True))


def _gathered(x: Tensor) -> dict[str, Tensor]:
    """x has a dimension for each mesh axis. Those gathered over go behind the others."""
    layer = x.flatten(1, 2)
    return {"outer": x.movedim(1, 2), "inner": x, "layer": layer, "data": x.movedim(0, 2)}


MESH_GROUPS = Layer(
    "mesh_groups",
    reference=_gathered,
    operands=lambda data_parallel, shards, hidden_shards, columns: {
        "x": Operand(
            (data_parallel, shards, hidden_shards, columns), split=Split(*MESH_AXES, stacked=3)
        )
    },
    graphs={
        "popxl": "ipuverify._device.graphs.groupings:mesh_groups",
        "torch": "ipuverify._layers.eager.layers:mesh_groups",
    },
    outputs={
        "outer": Split("data_parallel", "hidden_shards", stacked=2),
        "inner": Split("data_parallel", "shards", stacked=2),
        "layer": Split("data_parallel", stacked=1),
        "data": Split("shards", "hidden_shards", stacked=2),
    },
    dtypes=("int32",),
    mesh=mesh_2d,
)
