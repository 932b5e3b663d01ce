from __future__ import annotations

from popxl import ReplicaGrouping, Tensor
from popxl._recording import emit as _emit
from popxl.ops._collectives import _group


def layer_norm_distributed(
    t: Tensor, w: Tensor, b: Tensor, epsilon: float = 1e-5, group: ReplicaGrouping | None = None
) -> Tensor:
    """Layer norm of rows whose hidden axis is split over the members of `group`."""
    assert (t.rank, w.rank, b.rank) == (2, 1, 1)
    return _emit("layer_norm_distributed", t, w, b, eps=float(epsilon), group=_group(group))[0]
