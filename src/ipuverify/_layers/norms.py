"""The norms."""

import torch
from torch import Tensor

from ipuverify._layer import Layer, Operand, Stage, token_rows
from ipuverify.references.norms import rms_norm


def rms_operands(tokens: int, hidden: int, data_parallel: int = 1) -> dict[str, Operand]:
    return {"x": token_rows(tokens, hidden, data_parallel), "gain": Operand((hidden,), "gain")}


def _normed(x: Tensor, mean_square: Tensor, eps: float) -> Tensor:
    return (x.float() * torch.rsqrt(mean_square + eps)).to(x.dtype)


RMS_STAGES = (
    Stage("mean_square", lambda x: x.float().square().mean(-1, keepdim=True)),
    Stage("normed", _normed),
    Stage("y", lambda normed, gain: normed * gain),
)

RMS_NORM = Layer(
    "rms_norm",
    reference=rms_norm,
    operands=rms_operands,
    graphs={
        "popxl": "ipuverify._graphs.norms:rms_norm",
        "torch": "ipuverify._eager.layers:rms_norm",
    },
    lowering=lambda: {"shards": 1},
    stages=RMS_STAGES,
)
