"""Collectives over a constant grouping. An operand is [group, member, ...]."""

from typing import Any

from ipuverify._spec.layer import Layer, Operand
from ipuverify._spec.placement import Split
from ipuverify.references import collectives

PER_GROUP = Split(("outer", "inner"), stacked=1)
PER_MEMBER = Split(("outer", "inner"), "member", stacked=2)
DTYPES = ("float32", "float16", "bfloat16", "int32")


def grouping_mesh(replicas: int, stride: int, group_size: int) -> dict[str, int]:
    return {"outer": replicas // (stride * group_size), "member": group_size, "inner": stride}


def _operands(
    replicas: int, group_size: int, shape: list[int], operator: str = "max"
) -> dict[str, Operand]:
    def peak(top: float) -> float:
        share = top / group_size
        peaks = {"add": share, "mean": share, "square_add": share**0.5}
        return top ** (1 / group_size) if operator == "mul" else peaks.get(operator, top)

    return {"x": Operand((replicas // group_size, group_size, *shape), split=PER_MEMBER, peak=peak)}


def _collective(name: str, result: Split, dtypes: Any = DTYPES, **graphs: str) -> Layer:
    return Layer(
        name,
        reference=getattr(collectives, name),
        operands=_operands,
        graphs={"popxl": f"ipuverify._device.graphs.collectives:{name}", **graphs},
        outputs={"y": result},
        dtypes=dtypes,
        mesh=grouping_mesh,
        lowering=lambda group_size: {"shards": group_size},
    )


ALL_REDUCE = _collective(
    "all_reduce",
    PER_GROUP,
    (*DTYPES, "bool"),
    poprt="ipuverify._device.graphs.poprt.ops:all_reduce",
    torch="ipuverify._layers.eager.gloo:all_reduce",
)
ALL_GATHER = _collective(
    "all_gather",
    PER_GROUP,
    poprt="ipuverify._device.graphs.poprt.ops:all_gather",
    torch="ipuverify._layers.eager.gloo:all_gather",
)
REDUCE_SCATTER = _collective(
    "reduce_scatter", PER_MEMBER, torch="ipuverify._layers.eager.gloo:reduce_scatter"
)
REPLICATED_SLICE = _collective("replicated_slice", PER_MEMBER)
