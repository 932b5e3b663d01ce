"""Ops that only copy elements. Run on element numbers, each shows where its result came from."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipuverify._budget.estimate import Estimate, fewest_samples
from ipuverify._budget.formats import as_float64
from ipuverify._budget.torch_private import Op

MOVES = frozenset(
    """cat stack clone flip roll repeat tril triu index index_select gather take masked_select
    embedding constant_pad_nd index_put index_copy index_fill scatter masked_scatter
    slice_scatter select_scatter slice_backward select_backward diag_embed""".split()
)
_SELECTORS = ("mask", "index", "indices")
# Where element numbers start: float64 counts exactly from here, and no fill value comes near.
_FIRST = 2.0**52


def only_copies(op: Op, arguments: dict[str, Any]) -> bool:
    return not arguments.get("accumulate") and "reduce" not in op.overload


def move(
    op: Op, arguments: dict[str, Any], read: Callable[[Tensor], Estimate]
) -> Callable[[Tensor], Estimate]:
    """Call before the op runs. Returns what makes an estimate of its real result."""
    sources: list[Estimate] = []

    def numbered(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [numbered(each) for each in argument]
        if not isinstance(argument, Tensor):
            return argument
        start = _FIRST + sum(source.value.size for source in sources)
        sources.append(read(argument).reshaped((argument.numel(),)))
        return (start + torch.arange(argument.numel(), dtype=torch.float64)).view(argument.shape)

    numbers = op.call(
        *(v if k in _SELECTORS else numbered(v) for k, v in _positional(op, arguments))
    )
    index = numbers.numpy() - _FIRST
    count = fewest_samples(*sources)
    parts = [
        np.concatenate(each, -1) for each in zip(*(x.filled(count) for x in sources), strict=True)
    ]
    copied = (index >= 0) & (index < parts[0].size)
    value, *errors = (part[..., np.where(copied, index, 0).astype(np.int64)] for part in parts)
    errors = [np.where(copied, error, 0) for error in errors]
    return lambda out: Estimate.trimmed(np.where(copied, value, as_float64(out)), *errors)


def _positional(op: Op, arguments: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, arguments[name]) for name in op.positional if name in arguments]


def selectors(arguments: dict[str, Any]) -> list[Any]:
    return [arguments[name] for name in _SELECTORS if name in arguments]
