"""Gradients, and a step of Adam. Autograd and `torch.optim` are the references."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def gradients(
    layer: Callable[..., Tensor], dy: Tensor, operands: Mapping[str, Tensor], **params: Any
) -> dict[str, Tensor]:
    """The gradient of sum(y * dy) for each operand, named `d_` and the operand's name."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in operands.items()}
    with torch.enable_grad():
        found = torch.autograd.grad(layer(**leaves, **params), list(leaves.values()), dy)
    return {f"d_{name}": gradient for name, gradient in zip(leaves, found, strict=True)}


def learning_rate(step: int, *, steps: int, warm_up: int, low: float, high: float) -> float:
    """Rises in a straight line to `high` at step `warm_up`, and falls back to `low` at `steps`."""
    progress = step / warm_up if step < warm_up else (steps - step) / (steps - warm_up)
    return low + (high - low) * progress


def adam_step(
    weight: Tensor,
    first: Tensor,
    second: Tensor,
    gradient: Tensor,
    *,
    step: int,
    betas: Sequence[float],
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The weight and both moments after step number `step`, counting from 0, of AdamW.

    A device holds the betas in float32 and forms 1 - beta^t in float32, where it cancels. So does
    torch when it is asked to be `differentiable`.
    """
    weight, first, second = (tensor.detach().clone() for tensor in (weight, first, second))
    weight.grad = gradient
    beta1, beta2 = array("f", betas)
    optimizer = torch.optim.AdamW([weight], betas=(beta1, beta2), differentiable=True, **options)
    count = torch.tensor(float(step))
    optimizer.state[weight] = {"step": count, "exp_avg": first, "exp_avg_sq": second}
    optimizer.step()
    return weight, first, second
