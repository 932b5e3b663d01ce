"""Real gloo process groups, whose ranks are threads of this process talking over loopback."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ipuverify._errors import Unsupported

# A group holds a socket for each ordered pair of ranks.
LARGEST_GROUP = 16

Collective = Callable[[Any, torch.Tensor], tuple[Any, torch.Tensor]]


@functools.cache
def _device() -> Any:
    try:
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        # The groups of every size together hold more sockets than the usual limit of 1,024.
        if 0 <= soft < 4096:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, hard % 2**63), hard))
    except ImportError:
        pass
    return dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")


@functools.cache
def _ranks(size: int) -> list[Any]:
    if size > LARGEST_GROUP:
        raise Unsupported(f"the torch target has groups of at most {LARGEST_GROUP} ranks")
    gloo: Any = dist.ProcessGroupGloo
    store, options = dist.HashStore(), gloo._Options()
    options._devices, options._threads, options._timeout = [_device()], 1, timedelta(minutes=2)
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda rank: gloo(store, rank, size, options), range(size)))


def over_groups(
    collective: Collective, x: torch.Tensor, *, group_size: int, stride: int = 1
) -> torch.Tensor:
    """Runs `collective(rank, tensor) -> (work, result)` on every replica, a group at a time."""
    results = {}
    for members in torch.arange(len(x)).view(-1, group_size, stride).mT.flatten(0, 1).tolist():
        started = [
            collective(rank, x[replica].clone(memory_format=torch.contiguous_format))
            for rank, replica in zip(_ranks(group_size), members, strict=True)
        ]
        for replica, (work, result) in zip(members, started, strict=True):
            work.wait()
            results[replica] = result
    return torch.stack([results[replica] for replica in range(len(x))])


def all_reduce(
    x: torch.Tensor, *, group_size: int, stride: int = 1, op: Any = dist.ReduceOp.SUM
) -> torch.Tensor:
    options = dist.AllreduceOptions()
    options.reduceOp = op
    return over_groups(
        lambda rank, t: (rank.allreduce([t], options), t), x, group_size=group_size, stride=stride
    )
