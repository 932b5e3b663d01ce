"""Residuals and norms around an MLP, and a whole decoder layer. Weights are [out, in]."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, relu, silu

from ipuverify.references.attention import attention
from ipuverify.references.mlp import gated_mlp
from ipuverify.references.norms import Norm, layer_norm, rms_norm

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gated_silu": silu,
    "gated_gelu": gelu,
    "gelu": gelu,
    "relu": relu,
}


def llama_block(
    x: Tensor,
    gain: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    eps: float,
    norm: Norm = rms_norm,
) -> Tensor:
    """y = x + mlp(rms_norm(x))"""
    return x + gated_mlp(norm(x, gain, eps), gate, up, down)


def llama_layer(
    x: Tensor,
    attention_gain: Tensor,
    gain: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    eps: float,
    norm: Norm = rms_norm,
    **heads: Any,
) -> Tensor:
    """y = llama_block(x + attention(rms_norm(x))). `heads` are the arguments of `attention`."""
    middle = x + attention(norm(x, attention_gain, eps), eps=eps, norm=norm, **heads)
    return llama_block(middle, gain, gate, up, down, eps, norm)


def fused_layer_norm_mlp(
    x: Tensor,
    residual: Tensor,
    input_bias: Tensor,
    gain: Tensor,
    bias: Tensor,
    up: Tensor,
    up_bias: Tensor,
    down: Tensor,
    eps: float,
    activation: str = "gelu",
) -> tuple[Tensor, Tensor]:
    """DeepSpeed's first form. Returns the MLP's output, and the normalised sum."""
    normed = layer_norm(x + residual + input_bias, gain, bias, eps)
    return linear(ACTIVATIONS[activation](linear(normed, up) + up_bias), down), normed


def fused_rms_norm_mlp(
    x: Tensor,
    residual: Tensor,
    gain: Tensor,
    up_gate: Tensor,
    down: Tensor,
    eps: float,
    activation: str,
    input_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """DeepSpeed's second form: up is the first half of `up_gate`, and every activation gates.

    Returns the MLP's output, and the sum before the norm. That sum reaches the norm in float32.
    """
    total = (x if input_bias is None else x + input_bias).float() + residual.float()
    scale = torch.rsqrt(total.square().mean(-1, keepdim=True) + eps)
    up, gate = linear((total * scale).to(x.dtype) * gain, up_gate).chunk(2, -1)
    return linear(ACTIVATIONS[activation](gate) * up, down), total.to(x.dtype)
