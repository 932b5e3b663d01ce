"""A tensor's exact value, with the error that rounding may have put on it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ipuverify._budget.formats import Array, Format, as_float64


@dataclass
class History:
    """What happened on the way to a tensor."""

    unit: float = 0.0  # the coarsest unit roundoff, halved for a rounding with no sign of bias
    half_peak: float = 0.0  # the largest magnitude stored in float16
    overflow: tuple[Format, float] | None = None  # a value that does not fit its format
    may_overflow: tuple[Format, float] | None = None  # one that may not, in some order of a sum
    reduction: int = 0  # the longest
    worst_case: bool = False  # whether repeated operands called for a worst-case bound
    cast: Format | None = None  # the format of a cast of exact data
    computed: bool = False  # whether anything but that cast may have rounded

    def absorb(self, other: "History") -> None:
        self.unit, self.half_peak = max(self.unit, other.unit), max(self.half_peak, other.half_peak)
        self.overflow = self.overflow or other.overflow
        self.may_overflow = self.may_overflow or other.may_overflow
        self.reduction = max(self.reduction, other.reduction)
        self.worst_case |= other.worst_case
        self.computed |= other.computed or len({self.cast, other.cast} - {None}) > 1
        self.cast = self.cast or other.cast


class Estimate:
    """Immutable. Each part of the error is None where there is none.

    Attributes:
        value: float64.
        variance: of the random error, if all roundings were independent.
        samples: [count, *shape] float32 draws of the same error, carried through the same ops.
            They show what `variance` cannot: errors that elements share, and that add up.
        bound: on the systematic error, such as a rounded constant's.
        stored: the tensor that an exact estimate was made from.
        hops: how many additions between shards made it, if it comes straight from a contraction.
    """

    def __init__(
        self,
        value: Any,
        variance: Array | None = None,
        samples: Array | None = None,
        bound: Array | None = None,
        hops: int = 0,
    ) -> None:
        self._value = value if isinstance(value, torch.Tensor) else np.asarray(value)
        self.shape: tuple[int, ...] = tuple(self._value.shape)
        self.variance, self.bound = self._filled(variance), self._filled(bound)
        self.samples = None if samples is None else _broadcast(samples, (len(samples), *self.shape))
        self.hops = hops
        self.stored = value if isinstance(value, torch.Tensor) else None

    def _filled(self, part: Array | None) -> Array | None:
        return None if part is None else _broadcast(np.asarray(part), self.shape)

    @property
    def value(self) -> Array:
        """A weight stays a torch tensor until it is needed, for it is 4 times as large here."""
        if isinstance(self._value, torch.Tensor):
            self._value = as_float64(self._value)
        return self._value

    @property
    def exact(self) -> bool:
        return self.variance is None and self.bound is None

    def reach(self, sigmas: float = 6.0) -> Array:
        """How far from `value` a correct result can be."""
        spread = None if self.variance is None else sigmas * np.sqrt(self.variance)
        return total(spread, self.bound, default=np.zeros(self.shape))

    def moved(self, move: Callable[[Any], Any]) -> "Estimate":
        """Rearranges elements. `move` must count axes from the end, and work on torch tensors."""
        parts = (self._value, self.variance, self.samples, self.bound)
        value, variance, samples, bound = (None if part is None else move(part) for part in parts)
        return Estimate(value, variance, samples, bound, self.hops)

    def reshaped(self, shape: Sequence[int]) -> "Estimate":
        rank = len(self.shape)
        return self.moved(lambda part: part.reshape((*part.shape[: part.ndim - rank], *shape)))

    def loosened(self, bound: Array | None) -> "Estimate":
        return Estimate(self.value, self.variance, self.samples, total(self.bound, bound))

    def filled(self, count: int) -> tuple[Array, Array, Array, Array]:
        """Value, variance, `count` samples and bound, with zeros for None."""
        none = np.zeros(self.shape)
        variance, bound = total(self.variance, default=none), total(self.bound, default=none)
        if self.samples is None:
            return self.value, variance, np.zeros((count, *self.shape), np.float32), bound
        return self.value, variance, self.samples[:count], bound

    @classmethod
    def trimmed(cls, value: Array, variance: Array, samples: Array, bound: Array) -> "Estimate":
        """The inverse of `filled`."""
        kept = bound if bound.any() else None
        return cls(value, variance, samples, kept) if variance.any() else cls(value, bound=kept)


def _broadcast(x: Array, shape: tuple[int, ...]) -> Array:
    return x if x.shape == shape else np.broadcast_to(x, shape)


def total(*parts: Any, default: Any = None) -> Any:
    """The sum of those that are not None."""
    present = [part for part in parts if part is not None]
    return functools.reduce(np.add, present) if present else default


def fewest_samples(*estimates: Estimate, default: int = 0) -> int:
    return min((len(x.samples) for x in estimates if x.samples is not None), default=default)


def linear(value: Array, *terms: tuple[Any, Estimate]) -> Estimate:
    """`value`, whose error is the sum of each operand's error times a slope. None stands for 1."""
    count = fewest_samples(*(x for _, x in terms))
    variance = samples = bound = None
    for slope, x in terms:
        if x.variance is not None and x.samples is not None:
            drawn = x.samples[:count].reshape(count, *[1] * (value.ndim - len(x.shape)), *x.shape)
            if slope is None:
                variance, samples = total(variance, x.variance), total(samples, drawn)
            else:
                variance = total(variance, np.square(slope) * x.variance)
                samples = total(samples, np.asarray(slope, np.float32) * drawn)
        if x.bound is not None:
            bound = total(bound, x.bound if slope is None else np.abs(slope) * x.bound)
    return Estimate(value, variance, samples, bound)
