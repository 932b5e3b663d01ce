"""Refuses what will not fit in memory, before it is made."""

import contextlib
import resource
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from ipuverify._errors import UsageError

# Up to this length in every dimension, a few small operands cannot make anything large.
LONG = 4096
# How often a weight is held: as drawn, cut up, widened and read back.
WEIGHT_COPIES = 5


def require_memory(needed: float, what: str) -> None:
    free = _free()
    if needed > free:
        raise UsageError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:.1f} GB is free"
        )


def require_memory_for_module(make: Callable[[], torch.nn.Module], name: str) -> None:
    try:
        with torch.device("meta"):
            weights = sum(weight.nbytes for weight in make().parameters())
    except Exception:  # Its constructor needs real data, or will raise the same again.
        return
    require_memory(weights * WEIGHT_COPIES, name)


def _free() -> int:
    """A container, or `ulimit -v`, may set a lower limit than the host's."""
    free, used = psutil.virtual_memory().available, psutil.Process().memory_info()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", name).read_text()) - used.rss)
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        free = min(free, address_space - used.vms)
    return max(0, int(free))
