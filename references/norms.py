"""Norms over the last dimension."""

from collections.abc import Callable

import torch
from torch import Tensor

# Takes x, a gain and epsilon.
Norm = Callable[[Tensor, Tensor, float], Tensor]


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """y = x / sqrt(mean(x^2) + eps) * gain, in float32 until just before the gain, as in Llama."""
    wide = x.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (wide * scale).to(x.dtype) * gain


def gemma_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """The RMS norm as in Gemma: times 1 + gain, and in float32 until the very end."""
    wide = x.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (wide * scale * (1 + gain.float())).to(x.dtype)


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    """y = (x - mean(x)) / sqrt(var(x) + eps) * gain + bias, with the biased variance."""
    return torch.nn.functional.layer_norm(x, gain.shape, gain, bias, eps)
