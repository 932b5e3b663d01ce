"""Estimates what a case will need, so that one too large is refused before anything is drawn."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ipuverify._errors import UsageError
from ipuverify._spec.placement import Mesh, pieces

if TYPE_CHECKING:
    from ipuverify._spec.layer import Operand

# Up to this length in every dimension, a few small operands cannot make anything large.
LONG = 4096
# Fitted to the peaks of MLPs, norms and their gradients. First, how often an operand is held:
_WEIGHT_COPIES = 5  # as drawn, cut up, widened and read back
_INPUT_COPIES = 5  # on each replica that has it
# Then bytes for each element of what the reference makes:
_MADE = 15  # a value, a variance and samples
_JUDGED = 70  # the working space for its outputs, and for its largest tensor


class _Sizes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.made = [0]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        if not func.is_view:
            self.made += _elements(out)
        return out


def estimate(
    operands: Mapping[str, Operand],
    dtype: str,
    mesh: Mesh,
    reference: Callable[[dict[str, torch.Tensor]], Any],
) -> int:
    """In bytes. The reference is run on tensors that have a shape and no data."""
    shaped = {
        name: torch.empty(each.shape, dtype=getattr(torch, each.dtype or dtype), device="meta")
        for name, each in operands.items()
    }
    sizes, returned = _Sizes(), 0
    # Where it needs real data, what it has made so far is all that is known.
    with sizes, contextlib.suppress(Exception):
        returned = sum(_elements(reference(shaped)))
    needed = _MADE * sum(sizes.made) + _JUDGED * (max(sizes.made) + returned)
    for name, operand in operands.items():
        holders = math.prod(mesh.values()) // math.prod(pieces(operand.split, mesh))
        streamed = operand.kind in ("input", "variable")
        needed += shaped[name].nbytes * (_INPUT_COPIES * holders if streamed else _WEIGHT_COPIES)
    return needed


def _elements(result: Any) -> list[int]:
    return [each.numel() for each in tree_leaves(result) if torch.is_tensor(each)]


def is_small(operands: Mapping[str, Operand], mesh: Mesh) -> bool:
    """Whether a case is not worth an estimate."""
    shapes = [operand.shape for operand in operands.values()]
    longest = max((size for shape in shapes for size in shape), default=0)
    return longest <= LONG and sum(map(math.prod, shapes)) * math.prod(mesh.values()) < 2**25


def require(needed: float, what: str) -> None:
    free = _free()
    if needed > free:
        raise UsageError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:.1f} GB is free"
        )


def require_for_module(make: Callable[[], torch.nn.Module], name: str) -> None:
    try:
        with torch.device("meta"):
            weights = sum(weight.nbytes for weight in make().parameters())
    except Exception:  # Its constructor needs real data, or will raise the same again.
        return
    require(weights * _WEIGHT_COPIES, name)


def _free() -> int:
    """A container may have a lower limit than its host."""
    free = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limit = int(Path("/sys/fs/cgroup", name).read_text())
            free = min(free, limit - psutil.Process().memory_info().rss)
    return int(free)
