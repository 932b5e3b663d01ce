"""The layers, a replica at a time, on torch's own kernels."""

import torch
from torch import Tensor
from torch.nn import functional

from ipuverify._eager.gloo import all_reduce


def sharded_linear(x: Tensor, weight: Tensor, *, shards: int, dim: int) -> Tensor:
    """Each replica multiplies its x by its own piece of the weight, which is cut along `dim`."""
    pieces = weight.chunk(shards, dim)
    return torch.stack([functional.linear(rows, pieces[i % shards]) for i, rows in enumerate(x)])


def gated_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, shards: int) -> dict[str, Tensor]:
    stages = {
        "gate_proj": sharded_linear(x, gate, shards=shards, dim=0),
        "up_proj": sharded_linear(x, up, shards=shards, dim=0),
    }
    stages["activated"] = functional.silu(stages["gate_proj"])
    stages["product"] = stages["activated"] * stages["up_proj"]
    stages["partial"] = sharded_linear(stages["product"], down, shards=shards, dim=1)
    return stages | {"y": all_reduce(stages["partial"], group_size=shards)}


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain, eps)
