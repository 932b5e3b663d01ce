"""The rule for each aten op, by name."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ipuverify._budget.estimate import Estimate

Rule = Callable[..., Any]

# Each takes an Arithmetic and then the op's own arguments, with an Estimate for each tensor.
RULES: dict[str, Rule] = {}
# The ops that never round, and so need no rule while their operands are exact.
EXACT: set[str] = set()


def rule(*names: str, exact: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        EXACT.update(names if exact else ())
        return function

    return register


def along(
    x: Estimate, dim: int | Sequence[int] | None, keepdim: bool = False
) -> tuple[Estimate, Callable[[Estimate], Estimate]]:
    """`x` with the axes `dim` merged into a last one, and the way back for a reduction of it."""
    rank = len(x.shape)
    dims = [dim] if isinstance(dim, int) else dim or range(rank)
    axes = sorted({axis % rank - rank for axis in dims}) if rank else []
    kept = [size for axis, size in enumerate(x.shape, -rank) if axis not in axes]
    x.value  # noqa: B018 - numpy from here on
    moved = x.moved(lambda part: np.moveaxis(part, axes, range(-len(axes), 0)))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape, -rank)]
    merged = moved.reshaped((*kept, math.prod(x.shape[axis] for axis in axes)))
    return merged, lambda reduced: reduced.reshaped(shape if keepdim else kept)
