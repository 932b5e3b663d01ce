"""Real gloo process groups, whose ranks are threads of this process talking over loopback."""

import functools
import resource
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ipuverify._errors import Unsupported
from ipuverify._layers.eager.gloo_private import join_group, start_reduce_scatter

# A group holds a socket for each ordered pair of ranks.
LARGEST_GROUP = 16
# The groups of every size together hold more sockets than the usual limit of 1,024.
_OPEN_FILES = 4096

_OPERATORS = {"mul": "PRODUCT", "min": "MIN", "max": "MAX", "and": "MIN", "or": "MAX"}

Collective = Callable[[Any, Tensor], tuple[Any, Tensor]]


@functools.cache
def _ranks(size: int) -> list[Any]:
    if size > LARGEST_GROUP:
        raise Unsupported(f"the torch target has groups of at most {LARGEST_GROUP} ranks")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(_OPEN_FILES, hard % 2**63), hard))
    store = dist.HashStore()
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda rank: join_group(store, rank, size), range(size)))


def _over_groups(collective: Collective, x: Tensor, group_size: int, stride: int) -> Tensor:
    """Runs `collective(rank, tensor) -> (work, result)` on every rank.

    All groups travel together: a rank's tensor and result lead with a dimension for them.
    """
    members = x.unflatten(0, (-1, group_size, stride)).transpose(0, 1).flatten(1, 2)
    started = [
        collective(rank, member.clone(memory_format=torch.contiguous_format))
        for rank, member in zip(_ranks(group_size), members, strict=True)
    ]
    for work, _ in started:
        work.wait()
    results = torch.stack([result for _, result in started])
    return results.unflatten(1, (-1, stride)).transpose(0, 1).flatten(0, 2)


def all_reduce(x: Tensor, *, group_size: int, stride: int = 1, operator: str = "add") -> Tensor:
    options = dist.AllreduceOptions()
    options.reduceOp = getattr(dist.ReduceOp, _OPERATORS.get(operator, "SUM"))
    terms = x * x if operator == "square_add" else x
    y = _over_groups(lambda rank, t: (rank.allreduce([t], options), t), terms, group_size, stride)
    return y / group_size if operator == "mean" else y


def all_gather(
    x: Tensor, *, group_size: int, stride: int = 1, mode: str = "new_axis", axis: int = 0
) -> Tensor:
    def collective(rank: Any, t: Tensor) -> tuple[Any, Tensor]:
        whole = t.new_empty(group_size, *t.shape)
        return rank.allgather([list(whole)], [t]), whole.transpose(0, 1)

    y = _over_groups(collective, x, group_size, stride)
    if mode in ("concat", "auto"):
        return y.movedim(1, 1 + axis).flatten(1 + axis, 2 + axis)
    return y.flatten(1) if mode == "flat" else y


def reduce_scatter(x: Tensor, *, group_size: int, stride: int = 1, operator: str = "add") -> Tensor:
    options = dist.ReduceScatterOptions()
    options.reduceOp = getattr(dist.ReduceOp, _OPERATORS.get(operator, "SUM"))

    def collective(rank: Any, t: Tensor) -> tuple[Any, Tensor]:
        runs = t.unflatten(1, (group_size, -1)).transpose(0, 1).contiguous()
        mine = torch.empty_like(runs[0])
        return start_reduce_scatter(rank, mine, runs.flatten(0, 1), options), mine

    flat = (x * x if operator == "square_add" else x).flatten(1)
    y = _over_groups(collective, pad(flat, (0, -flat.shape[1] % group_size)), group_size, stride)
    return y / group_size if operator == "mean" else y


class _Summed(torch.autograd.Function):
    """An all-reduce in the forward pass, the backward pass or both."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dict[str, Any], ways: tuple[bool, bool]) -> Tensor:
        ctx.group, ctx.summed = group, ways[1]
        return all_reduce(x, **group) if ways[0] else x.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return all_reduce(dy, **ctx.group) if ctx.summed else dy, None, None


def summed(
    x: Tensor, group_size: int, stride: int = 1, *, forward: bool = True, backward: bool = True
) -> Tensor:
    """An all-reduce that autograd can follow. Tensor parallelism needs each half by itself."""
    if group_size == 1:
        return x
    return _Summed.apply(x, {"group_size": group_size, "stride": stride}, (forward, backward))
