from __future__ import annotations

from popxl import ReplicaGrouping, Tensor, ops

from .layer_norm import _gain_and_bias, _Norm


class GroupNorm(_Norm):
    def __init__(
        self,
        num_groups: int,
        replica_grouping: ReplicaGrouping | None = None,
        eps: float = 1e-5,
        cache: bool = False,
    ) -> None:
        super().__init__(cache)
        self.num_groups, self.replica_grouping, self.eps = num_groups, replica_grouping, eps

    def build(self, x: Tensor) -> Tensor:
        self.weight, self.bias = _gain_and_bias(self, x, self.replica_grouping)
        return ops.group_norm(x, self.weight, self.bias, self.num_groups, self.eps)
