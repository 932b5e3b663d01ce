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
        overflow: [2, *shape], how far overflow moves each element, and zero where it does not:
            first if what cannot fit is clamped, then if all that may not fit becomes infinite.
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
        overflow: Array | None = None,
    ) -> None:
        self._value = value if isinstance(value, torch.Tensor) else np.asarray(value)
        self.shape: tuple[int, ...] = tuple(self._value.shape)
        self.variance, self.bound = self._filled(variance), self._filled(bound)
        self.samples = None if samples is None else _broadcast(samples, (len(samples), *self.shape))
        self.overflow = None if overflow is None else _broadcast(overflow, (2, *self.shape))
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
        return self.variance is None and self.bound is None and self.overflow is None

    def reach(self, sigmas: float = 6.0) -> Array:
        """How far from `value` a correct result can be."""
        spread = None if self.variance is None else sigmas * np.sqrt(self.variance)
        return total(spread, self.bound, default=np.zeros(self.shape))

    def span(self, sigmas: float = 6.0) -> tuple[Array, Array]:
        """The lowest and the highest that a correct result can be, overflow included."""
        reach = self.reach(sigmas)
        low, high = self.value - reach, self.value + reach
        if self.overflow is not None:
            ends = self.value + self.overflow
            low, high = np.minimum(low, ends.min(0)), np.maximum(high, ends.max(0))
        lost = ~np.isnan(self.value) & (np.isnan(low) | np.isnan(high))
        return np.where(lost, -np.inf, low), np.where(lost, np.inf, high)

    @property
    def unknown(self) -> Array:
        """Which elements could be any number."""
        return ~np.isfinite(self.reach())

    def unknown_where(self, mask: Array) -> "Estimate":
        """Those elements, and all that is computed from them, will go unjudged."""
        return self.loosened(np.where(mask, np.inf, 0.0)) if np.any(mask) else self

    def with_value(self, value: Array) -> "Estimate":
        """The same error around another value, to whose shape it is broadcast."""
        x = self.reshaped((1,) * (np.ndim(value) - len(self.shape)) + self.shape)
        return Estimate(value, x.variance, x.samples, x.bound, overflow=x.overflow)

    def broadcast(self, shape: Sequence[int]) -> "Estimate":
        return self.with_value(np.broadcast_to(self.value, tuple(shape)))

    def moved(self, move: Callable[[Any], Any]) -> "Estimate":
        """Rearranges elements. `move` must count axes from the end, and work on torch tensors."""
        parts = (self._value, self.variance, self.samples, self.bound, self.overflow)
        value, variance, samples, bound, overflow = (p if p is None else move(p) for p in parts)
        return Estimate(value, variance, samples, bound, self.hops, overflow)

    @staticmethod
    def merged(merge: Callable[..., Array], *sources: "Estimate") -> "Estimate":
        """Takes each element from one of `sources`. `merge` gets a numpy array for each, must
        count axes from the end, and must not write to them.
        """
        count = fewest_samples(*sources)

        def part(arrays: list[Array | None], *lead: int, dtype: type = np.float64) -> Array | None:
            if all(array is None for array in arrays):
                return None
            filled = (
                np.broadcast_to(dtype(0), (*lead, *x.shape)) if array is None else array
                for array, x in zip(arrays, sources, strict=True)
            )
            return merge(*filled)

        variance = _unless_zero(part([x.variance for x in sources]))
        draws = [None if x.samples is None else x.samples[:count] for x in sources]
        return Estimate(
            merge(*(x.value for x in sources)),
            variance,
            None if variance is None else part(draws, count, dtype=np.float32),
            _unless_zero(part([x.bound for x in sources])),
            overflow=_unless_zero(part([x.overflow for x in sources], 2)),
        )

    @staticmethod
    def select(condition: Array, a: "Estimate", b: "Estimate") -> "Estimate":
        """As `np.where`. Nothing of an element that is not chosen survives."""
        shape = np.broadcast_shapes(np.shape(condition), a.shape, b.shape)
        choose = functools.partial(np.where, condition)
        return Estimate.merged(choose, a.broadcast(shape), b.broadcast(shape))

    @staticmethod
    def joined(sources: Sequence["Estimate"], axis: int = -1) -> "Estimate":
        """As `np.concatenate`. `axis` is negative."""
        return Estimate.merged(lambda *parts: np.concatenate(parts, axis), *sources)

    def written(self, window: Callable[[Array], Array], new: "Estimate") -> "Estimate":
        """A copy with `new` in the view that `window` takes, which counts axes from the end."""

        def write(old: Array, part: Array) -> Array:
            out = np.array(old, np.result_type(old, part), order="C")
            window(out)[...] = part
            return out

        return Estimate.merged(write, self, new)

    def reshaped(self, shape: Sequence[int]) -> "Estimate":
        rank = len(self.shape)
        return self.moved(lambda part: part.reshape((*part.shape[: part.ndim - rank], *shape)))

    def loosened(self, bound: Array | None) -> "Estimate":
        bound = total(self.bound, bound)
        return Estimate(self.value, self.variance, self.samples, bound, overflow=self.overflow)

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


def _unless_zero(part: Array | None) -> Array | None:
    return part if part is not None and part.any() else None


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
