"""Works on a large tensor a few rows at a time. This is for speed and memory alone: the many
temporaries of a rule then stay in the cache.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import EllipsisType
from typing import Any, TypeVar, cast

import numpy as np

from ipuverify._budget.estimate import Estimate
from ipuverify._budget.formats import Array

# Elements. Smaller blocks spend their time in calls, and larger ones leave the cache.
BLOCK = 2**17

Block = tuple[slice, ...]
Rule = TypeVar("Rule", bound=Callable[..., Estimate])


def blocks(shape: Sequence[int], most: int = BLOCK) -> Iterator[Block]:
    """A slice for each axis. Rows stay whole, however long."""
    whole = (slice(None),) * len(shape)
    if len(shape) < 2 or math.prod(shape) <= most:
        yield whole
        return
    axis = next(
        a for a in range(len(shape) - 1) if math.prod(shape[a + 1 :]) <= max(most, shape[-1])
    )
    step = max(1, most // math.prod(shape[axis + 1 :]))
    for outer in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], step):
            inner = slice(start, start + step)
            yield (*(slice(i, i + 1) for i in outer), inner, *whole[axis + 1 :])


def part_of(x: Any, block: Block) -> Any:
    """What an operand, which may be broadcast, gives to a block."""
    if not isinstance(x, Estimate | np.ndarray) or not x.shape:
        return x
    cuts = zip(block[-len(x.shape) :], x.shape, strict=True)
    index: tuple[EllipsisType | slice, ...] = (
        ...,
        *(cut if length > 1 else slice(None) for cut, length in cuts),
    )
    return x.moved(lambda part: part[index]) if isinstance(x, Estimate) else x[index]


def assembled(
    rows: Sequence[int],
    pieces: Iterable[tuple[Block, Estimate]],
    count: int,
    value: Array | None = None,
) -> Estimate:
    """One estimate with `count` draws. `rows` is its shape but for the last axis.

    If its `value` is given, that is shared and not copied from the pieces.
    """
    whole: list[Array | None] = [None] * 5
    for block, piece in pieces:
        if piece.shape[:-1] == tuple(rows):
            return piece
        own = piece.value if value is None else None
        parts = own, piece.variance, piece.draws(count), piece.bound, piece.overflow
        for i, part in enumerate(parts):
            if part is None:
                continue
            array = whole[i]
            if array is None:
                leading = part.shape[: part.ndim - len(piece.shape)]
                array = whole[i] = np.zeros((*leading, *rows, piece.shape[-1]), part.dtype)
            array[(slice(None),) * (part.ndim - len(block)) + block] = part
    made, *errors = whole
    value = made if value is None else value
    assert value is not None
    return Estimate(value, *errors)


def by_rows(rule: Rule, keeps_value: bool = False) -> Rule:
    """For a rule that takes an Arithmetic, and makes each row from that row of its operands."""

    @functools.wraps(rule)
    def blockwise(ar: Any, *args: Any, **kwargs: Any) -> Estimate:
        if ar.draws:
            return rule(ar, *args, **kwargs)
        operands = [x for x in args if isinstance(x, Estimate)]
        if math.prod(x.size for x in operands) <= BLOCK:
            return rule(ar, *args, **kwargs)
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        if len(shape) < 2 or math.prod(shape) <= BLOCK:
            return rule(ar, *args, **kwargs)
        ar = ar.drawing_for(math.prod(shape), operands)

        def piece(block: Block) -> Estimate:
            options = {name: part_of(x, block) for name, x in kwargs.items()}
            return rule(ar, *(part_of(x, block) for x in args), **options)

        pieces = ((block, piece(block)) for block in blocks(shape))
        return assembled(shape[:-1], pieces, ar.draws, operands[0].value if keeps_value else None)

    return cast(Rule, blockwise)


def errors_by_rows(rule: Rule) -> Rule:
    """The same, for a rule whose result has the very value of its one operand."""
    return by_rows(rule, keeps_value=True)
