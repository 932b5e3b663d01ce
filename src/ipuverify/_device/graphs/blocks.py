"""A residual, an RMS norm and a gated MLP, under 1D or 2D tensor parallelism and RTS."""

from __future__ import annotations

import popxl

from ipuverify._device.graphs.mlp import GatedMLP
from ipuverify._device.graphs.modules import Call, LayerModule
from ipuverify._device.graphs.norms import RMSNorm
from ipuverify._device.graphs.weights import Built
from ipuverify._device.worker.program import Arrays


class Block(LayerModule):
    STAGES = ("y", "norm", "mlp", *GatedMLP.STAGES[1:])

    def __init__(self, norm: RMSNorm, mlp: GatedMLP) -> None:
        super().__init__()
        self.norm, self.mlp = norm, mlp

    def build(self, x: popxl.Tensor) -> tuple[popxl.Tensor, ...]:
        normed = self.norm(x)[0]
        mlp, *stages = self.mlp(normed)
        return (x + mlp, normed, mlp, *stages)

    def mapping(self, weights: Arrays) -> Arrays:
        parts = {"norm": self.norm.mapping(weights), "mlp": self.mlp.mapping(weights)}
        return {f"{part}.{name}": data for part in parts for name, data in parts[part].items()}


def llama_block(
    x: popxl.Tensor,
    dy: popxl.Tensor | None = None,
    *,
    hidden: int,
    intermediate: int,
    eps: float,
    shards: int,
    hidden_shards: int = 1,
    shard_over: int | None = None,
) -> Built:
    mlp = GatedMLP(hidden, intermediate, shards, hidden_shards)
    block = Block(RMSNorm(eps, hidden_shards), mlp)
    return Call(block, x, shard_over).run(dy, shards * hidden_shards)
