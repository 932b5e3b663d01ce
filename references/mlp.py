"""Feed-forward layers. Weights are [out, in], as in `torch.nn.Linear`."""

from torch import Tensor
from torch.nn.functional import linear, silu


def gated_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """y = (silu(x gate^T) * x up^T) down^T, with every step stored in the dtype of x."""
    return linear(silu(linear(x, gate)) * linear(x, up), down)


def biased_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """y = x weight^T + bias, with the product stored before the bias is added."""
    return linear(x, weight) + bias
