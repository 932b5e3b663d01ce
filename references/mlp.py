"""Feed-forward layers. Weights are [out, in], as in `torch.nn.Linear`."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn.functional import gelu, linear, relu, silu

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "relu": relu,
}


def gated_mlp(
    x: Tensor, gate: Tensor, up: Tensor, down: Tensor, activation: str = "silu"
) -> Tensor:
    """y = (activation(x gate^T) * x up^T) down^T, with every step stored in the dtype of x."""
    return linear(ACTIVATIONS[activation](linear(x, gate)) * linear(x, up), down)


def biased_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """y = x weight^T + bias, with the product stored before the bias is added."""
    return linear(x, weight) if bias is None else linear(x, weight) + bias


def plain_mlp(
    x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor, activation: str
) -> Tensor:
    """y = activation(x up^T + up_bias) down^T + down_bias, as in GPT-2."""
    return biased_linear(ACTIVATIONS[activation](biased_linear(x, up, up_bias)), down, down_bias)
