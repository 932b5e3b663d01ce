"""A residual, a norm and an MLP together: Llama's block, and DeepSpeed's two fused forms."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from ipuverify._layers.groupings import mesh_2d
from ipuverify._layers.mlp import COLUMNS, PER_SHARD, mlp_weights, partial_sums
from ipuverify._spec.layer import ROWS, Layer, Operand, Stage, token_rows
from ipuverify._spec.placement import Split
from ipuverify.references import blocks
from ipuverify.references.norms import layer_norm, rms_norm

HIDDEN = Split("data_parallel", "hidden_shards")

RESIDUAL = Layer(
    "residual",
    reference=lambda x, update: x + update,
    operands=lambda tokens, hidden, data_parallel=1: dict.fromkeys(
        ("x", "update"), token_rows(tokens, hidden, data_parallel, peak=lambda top: top / 2)
    ),
    graphs={
        "popxl": "ipuverify._device.graphs.blocks:residual",
        "poprt": "ipuverify._device.graphs.poprt.layers:residual",
        "torch": "ipuverify._layers.eager.layers:residual",
    },
    lowering=lambda: {"shards": 1},
)


def _block_operands(
    tokens: int, hidden: int, intermediate: int, data_parallel: int = 1
) -> dict[str, Operand]:
    return {
        "x": Operand((data_parallel * tokens, hidden), split=HIDDEN, peak=lambda top: top / 2),
        "gain": Operand((hidden,), "gain", Split("hidden_shards")),
        **mlp_weights(hidden, intermediate, "hidden_shards"),
    }


LLAMA_BLOCK = Layer(
    "llama_block",
    reference=blocks.llama_block,
    operands=_block_operands,
    graphs={
        "popxl": "ipuverify._device.graphs.blocks:llama_block",
        "torch": "ipuverify._layers.eager.layers:llama_block",
    },
    outputs={"y": HIDDEN},
    partials=("float32", "float16"),
    mesh=mesh_2d,
    lowering=lambda shards, hidden_shards=1: {"shards": (shards, hidden_shards)},
    stages=(
        Stage("norm", rms_norm, HIDDEN, summed=True),
        Stage("gate_proj", lambda norm, gate: linear(norm, gate), COLUMNS, summed=True),
        Stage("up_proj", lambda norm, up: linear(norm, up), COLUMNS, summed=True),
        Stage("activated", lambda gate_proj: silu(gate_proj), COLUMNS),
        Stage("product", lambda activated, up_proj: activated * up_proj, COLUMNS),
        Stage("partial", partial_sums, Split("shards", *HIDDEN.axes, stacked=1)),
        Stage("mlp", lambda partial: partial.sum(0), HIDDEN, summed=True),
        Stage("y", lambda x, mlp: x + mlp, HIDDEN),
    ),
)


def _fused_operands(
    tokens: int, hidden: int, intermediate: int, data_parallel: int, biased: bool
) -> dict[str, Operand]:
    rows = token_rows(tokens, hidden, data_parallel, peak=lambda top: top / 4)
    return {
        "x": rows,
        "residual": rows,
        "gain": Operand((hidden,), "gain"),
        "down": mlp_weights(hidden, intermediate)["down"],
    } | ({"input_bias": Operand((hidden,), "bias")} if biased else {})


def _layer_norm_operands(
    tokens: int, hidden: int, intermediate: int, data_parallel: int = 1
) -> dict[str, Operand]:
    return _fused_operands(tokens, hidden, intermediate, data_parallel, biased=True) | {
        "bias": Operand((hidden,), "bias"),
        "up": mlp_weights(hidden, intermediate)["up"],
        "up_bias": Operand((intermediate,), "bias", Split("shards")),
    }


def _rms_norm_operands(
    tokens: int, hidden: int, intermediate: int, biased: bool, data_parallel: int = 1
) -> dict[str, Operand]:
    shared = _fused_operands(tokens, hidden, intermediate, data_parallel, biased)
    return shared | {"up_gate": Operand((2 * intermediate, hidden), "weight", Split("shards"))}


def _wide_total(x: Tensor, residual: Tensor, input_bias: Tensor | None = None) -> Tensor:
    return (x if input_bias is None else x + input_bias).float() + residual.float()


def _narrow_norm(total: Tensor, gain: Tensor, eps: float) -> Tensor:
    return (total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps)).to(gain.dtype) * gain


def _gated(norm: Tensor, up_gate: Tensor, activation: str) -> Tensor:
    up, gate = linear(norm, up_gate).chunk(2, -1)
    return blocks.ACTIVATIONS[activation](gate) * up


def _fused(form: str, operands: Any, *stages: Stage) -> Layer:
    return Layer(
        f"fused_{form}",
        reference=getattr(blocks, f"fused_{form}"),
        operands=operands,
        graphs={
            "popxl": f"ipuverify._device.graphs.fused:{form}",
            "deepspeed": f"ipuverify._layers.eager.fused:{form}",
        },
        outputs={"y": ROWS, "second": ROWS},
        partials=("float32", "float16"),
        stages=(
            *stages,
            Stage("partial", partial_sums, PER_SHARD),
            Stage("y", lambda partial: partial.sum(0), summed=True),
        ),
    )


FUSED_LAYER_NORM_MLP = _fused(
    "layer_norm_mlp",
    _layer_norm_operands,
    Stage("total", lambda x, residual, input_bias: x + residual + input_bias),
    Stage("second", lambda total, gain, bias, eps: layer_norm(total, gain, bias, eps)),
    Stage("product", lambda second, up, up_bias: gelu(linear(second, up) + up_bias), COLUMNS),
)
FUSED_RMS_NORM_MLP = _fused(
    "rms_norm_mlp",
    _rms_norm_operands,
    Stage("total", _wide_total),
    Stage("second", lambda total, x: total.to(x.dtype)),
    Stage("norm", _narrow_norm),
    Stage("product", _gated, COLUMNS),
)
