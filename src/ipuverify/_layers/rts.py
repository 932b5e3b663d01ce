"""Variables under replicated tensor sharding, and in remote memory."""

import torch
from torch import Tensor

from ipuverify._layers.collectives import PER_GROUP, grouping_mesh
from ipuverify._spec.layer import Layer, Operand
from ipuverify._spec.placement import Split
from ipuverify.references import groupings, rts


def _mesh(replicas: int, stride: int, group_size: int, transposed: bool = False) -> dict[str, int]:
    """A transposed grouping's groups are the members of the original, repeated along `copy`."""
    if not transposed:
        return grouping_mesh(replicas, stride, group_size)
    copies = replicas // (stride * group_size)
    return {"copy": copies, "outer": group_size, "member": stride, "inner": 1}


def _operands(
    replicas: int, group_size: int, shape: list[int], steps: int, transposed: bool = False
) -> dict[str, Operand]:
    def peak(top: float) -> float:
        return top / (steps + 1)

    groups = group_size if transposed else replicas // group_size
    return {
        "x": Operand((groups, steps, *shape), split=PER_GROUP, peak=peak),
        "w": Operand((groups, *shape), "variable", peak=peak),
    }


def _states(
    x: Tensor,
    w: Tensor,
    update: str,
    replicas: int,
    stride: int,
    group_size: int,
    transposed: bool = False,
    retrieval_mode: str = "one_per_group",
) -> dict[str, Tensor]:
    states = rts.updated(w, x, update)
    before, after = states[:, :-1], states[:, 1:]
    if retrieval_mode == "one_per_group":
        return {"before": before, "after": after, "stored": after.transpose(0, 1).squeeze(1)}
    # Such a variable cannot be written, so what it held before the first copy is unknown.
    groups = groupings.assignment(replicas, stride, group_size)
    groups = groupings.transpose(groups) if transposed else groups
    return {"after": after, "stored": after[groups].transpose(0, 1)}


RTS_VARIABLE = Layer(
    "rts_variable",
    reference=_states,
    operands=_operands,
    graphs={"popxl": "ipuverify._device.graphs.rts:update_in_place"},
    outputs={"before": PER_GROUP, "after": PER_GROUP, "stored": None},
    dtypes=("float32", "float16", "int32"),
    mesh=_mesh,
)


def _shard_sizes(replicas: int, group_size: int, elements: int) -> Tensor:
    sizes = [rts.shard_size(elements, group_size, factor) for factor in range(1, replicas + 2)]
    return torch.tensor(sizes, dtype=torch.int32)


RTS_FACTORS = Layer(
    "rts_factors",
    reference=_shard_sizes,
    operands=lambda: {},
    graphs={"popxl": "ipuverify._device.graphs.rts:sharding_factors"},
    outputs={"y": Split()},
    dtypes=("int32",),
    mesh=lambda replicas, distributed: {"replica": 1 if distributed else replicas},
)
