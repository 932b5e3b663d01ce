"""Collectives. What differs between replicas is [group, member, ...]; what the members of a group
have in common is [group, ...].
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

_OPERATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "add": lambda x: x.sum(1, dtype=x.dtype),
    "mean": lambda x: x.mean(1),
    "mul": lambda x: x.prod(1, dtype=x.dtype),
    "min": lambda x: x.amin(1),
    "max": lambda x: x.amax(1),
    "and": lambda x: x.all(1),
    "or": lambda x: x.any(1),
    "square_add": lambda x: (x * x).sum(1, dtype=x.dtype),
}


def all_reduce(x: Tensor, operator: str) -> Tensor:
    return _OPERATORS[operator](x)


def all_gather(x: Tensor, mode: str = "new_axis", axis: int = 0) -> Tensor:
    """The members' tensors in order: stacked, joined along `axis`, or flattened and joined."""
    dim = 1 + axis % (x.ndim - 2 + (mode == "new_axis"))
    if mode == "new_axis":
        return x.movedim(1, dim)
    return x.flatten(1) if mode == "flat" else torch.cat(x.unbind(1), dim)


def reduce_scatter(x: Tensor, operator: str) -> Tensor:
    """Each member gets an equal run of the flattened result, whose end is padded with zeros."""
    members = x.shape[1]
    flat = all_reduce(x, operator).flatten(1)
    return pad(flat, (0, -flat.shape[1] % members)).unflatten(1, (members, -1))


def replicated_slice(x: Tensor, axis: int) -> Tensor:
    """Each member keeps its own part of `axis`. popxl drops the axis if a part has length 1."""
    parts = x.chunk(x.shape[1], 2 + axis)
    return torch.stack([part[:, member] for member, part in enumerate(parts)], 1).squeeze(2 + axis)
