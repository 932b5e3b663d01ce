"""Norms over the last dimension."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """y = x / sqrt(mean(x^2) + eps) * gain, in float32 until just before the gain, as in Llama."""
    wide = x.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (wide * scale).to(x.dtype) * gain


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    """y = (x - mean(x)) / sqrt(var(x) + eps) * gain + bias, with the biased variance."""
    return torch.nn.functional.layer_norm(x, gain.shape, gain, bias, eps)
