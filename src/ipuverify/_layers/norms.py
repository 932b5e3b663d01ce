"""The norms."""

from functools import partial

import torch
from torch import Tensor

from ipuverify._spec.layer import Layer, Operand, Stage, token_rows
from ipuverify._spec.placement import Split
from ipuverify.references import poprt
from ipuverify.references.norms import Norm, gemma_norm, layer_norm, rms_norm


def rms_operands(tokens: int, hidden: int, data_parallel: int = 1) -> dict[str, Operand]:
    return {"x": token_rows(tokens, hidden, data_parallel), "gain": Operand((hidden,), "gain")}


def rms_norm_of(frontend: str) -> Norm:
    """PopRT models round in other places than Llama does, and so have their own reference."""
    return poprt.rms_norm if frontend == "poprt" else rms_norm


def _normed(x: Tensor, mean_square: Tensor, eps: float, frontend: str) -> Tensor:
    if frontend == "poprt":
        return poprt.rms_normed(x, mean_square, eps)
    return (x.float() * torch.rsqrt(mean_square + eps)).to(x.dtype)


RMS_STAGES = (
    Stage("mean_square", lambda x: x.float().square().mean(-1, keepdim=True)),
    Stage("normed", _normed),
    Stage("y", lambda normed, gain: normed * gain),
)

RMS_NORM = Layer(
    "rms_norm",
    reference=lambda x, gain, eps, frontend: rms_norm_of(frontend)(x, gain, eps),
    operands=rms_operands,
    graphs={
        "popxl": "ipuverify._device.graphs.norms:rms_norm",
        "poprt": "ipuverify._device.graphs.poprt.layers:rms_norm",
        "torch": "ipuverify._layers.eager.layers:rms_norm",
    },
    lowering=lambda: {"shards": 1},
    stages=RMS_STAGES,
)

GEMMA_NORM = Layer(
    "gemma_norm",
    reference=gemma_norm,
    operands=rms_operands,
    graphs={
        "popxl": "ipuverify._device.graphs.norms:gemma_norm",
        "poprt": "ipuverify._device.graphs.poprt.layers:gemma_norm",
        "torch": "ipuverify._layers.eager.layers:gemma_norm",
    },
    lowering=lambda: {"shards": 1},
)


def _layer_norm_operands(
    tokens: int, hidden: int, data_parallel: int = 1, axis: str | None = None
) -> dict[str, Operand]:
    # Half of the range leaves room for x - mean.
    x = Operand(
        (data_parallel * tokens, hidden),
        split=Split("data_parallel", axis),
        peak=lambda top: top / 2,
    )
    return {"x": x} | {name: Operand((hidden,), name, Split(axis)) for name in ("gain", "bias")}


def _variance(stable: bool) -> dict[str, str]:
    return {"variance": "stable" if stable else "one_pass"}


LAYER_NORM = Layer(
    "layer_norm",
    reference=layer_norm,
    operands=_layer_norm_operands,
    graphs={
        "popxl": "ipuverify._device.graphs.norms:layer_norm",
        "poprt": "ipuverify._device.graphs.poprt.layers:layer_norm",
        "torch": "ipuverify._layers.eager.layers:layer_norm",
    },
    lowering=_variance,
)

DISTRIBUTED_LAYER_NORM = Layer(
    "distributed_layer_norm",
    reference=layer_norm,
    operands=partial(_layer_norm_operands, axis="shards"),
    graphs={
        "popxl": "ipuverify._device.graphs.norms:distributed_layer_norm",
        "torch": "ipuverify._layers.eager.layers:distributed_layer_norm",
    },
    outputs={"y": Split("data_parallel", "shards")},
    lowering=lambda stable, shards: {"shards": shards, **_variance(stable)},
)
