from __future__ import annotations

from typing import Any

from popxl import Tensor

from ..module import Module
from ..ops.layer_norm_distributed import layer_norm_distributed
from .layer_norm import _gain_and_bias


class LayerNormDistributed(Module):
    """`replica_grouping` is the group over which the hidden axis is split."""

    def __init__(self, replica_grouping: Any = None) -> None:
        super().__init__()
        self.replica_grouping = replica_grouping

    def build(self, x: Tensor, eps: float = 1e-5) -> Tensor:
        gain, bias = _gain_and_bias(self, x, self.replica_grouping.transpose())
        return layer_norm_distributed(x, gain, bias, eps, self.replica_grouping)
