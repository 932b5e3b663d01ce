"""Replicated tensor sharding changes where a variable is kept, and never its value."""

import torch
from torch import Tensor


def updated(w: Tensor, x: Tensor, update: str) -> Tensor:
    """The states of w, [group, 1 + step, ...], as each step of x is added to it or replaces it."""
    states = [w]
    for change in x.unbind(1):
        states.append(states[-1] + change if update == "add" else change)
    return torch.stack(states, 1)


def shard_size(elements: int, group_size: int, shard_over: int) -> int:
    """The length of a padded shard, or 0 if the group cannot be sharded that way."""
    return 0 if group_size % shard_over else -(-elements // shard_over)
