"""Gradients, and a step of Adam. Autograd and `torch.optim` are the references."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor


def gradients(
    layer: Callable[..., Tensor], dy: Tensor, operands: Mapping[str, Tensor], **params: float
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
    weight: Tensor, first: Tensor, second: Tensor, gradient: Tensor, *, step: int, **options: object
) -> tuple[Tensor, Tensor, Tensor]:
    """The weight and both moments after step number `step`, counting from 0, of AdamW."""
    weight = weight.detach().clone()
    weight.grad = gradient
    optimizer = torch.optim.AdamW([weight], foreach=False, **options)  # type: ignore[arg-type]
    state = {"step": torch.tensor(float(step)), "exp_avg": first.clone()}
    optimizer.state[weight] = state | {"exp_avg_sq": second.clone()}
    optimizer.step()
    return weight, optimizer.state[weight]["exp_avg"], optimizer.state[weight]["exp_avg_sq"]
