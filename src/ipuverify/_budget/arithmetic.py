"""The primitives from which every rule is built: a rounding, a sum, a product, a function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ipuverify._budget import noise
from ipuverify._budget.estimate import Estimate, History, fewest_samples, linear, total
from ipuverify._budget.formats import FLOAT, HALF, Array, Format
from ipuverify._budget.lowering import Lowering
from ipuverify._budget.tolerances import Limits

# The error of float32 exp, log, tanh and the like, in unit roundoffs. numpy documents up to 3.8
# ULP for its vector kernels; the rounding of the result is counted besides.
_LIBRARY_ERROR = 6.0
# A value this close to the largest number can be carried past it by its own error.
_NEARLY = 0.97


@dataclass(frozen=True)
class Arithmetic:
    """Computes on estimates, storing each result in `format` and noting it in `history`."""

    format: Format
    lowering: Lowering
    limits: Limits
    history: History

    def to(self, format: Format) -> "Arithmetic":
        return replace(self, format=format)

    @property
    def wide(self) -> "Arithmetic":
        """That of accumulators: float32 at least."""
        return self if self.format.digits >= FLOAT.digits else self.to(FLOAT)

    @property
    def stochastic(self) -> bool:
        return self.lowering.rounding == "stochastic" and self.format.digits < FLOAT.digits

    def rounding(self, size: Array) -> Array:
        """The variance from rounding a value of this size."""
        return np.square(self.format.ulp(size)) * ((1 + self.stochastic) / 12)

    def roundings(self, squares: Array, count: Any = 0) -> Array:
        """The variance from rounding values whose squares sum to `squares`, whatever their
        mantissas. `count` of them may be subnormal.
        """
        variance = squares * (self.format.unit**2 * (1 + self.stochastic) / 3)
        if count:
            step = self.format.smallest_normal * 2 if self.format.flushes else self.format.tiny
            variance = variance + (squares > 0) * (count * step**2 * (1 + self.stochastic) / 12)
        return variance

    def may_reach(self, magnitudes: Any) -> None:
        """Notes what some correct lowering may have to store."""
        peak = _finite_peak(np.asarray(magnitudes))
        if peak > _NEARLY * self.format.largest:
            self.history.may_overflow = self.format, peak

    def disturbed(self, x: Estimate, variance: Array, key: Array | None = None) -> Estimate:
        """Adds a new random error, which elements with the same `key` share."""
        count = min(fewest_samples(x, default=noise.MOST), noise.affordable(x.value))
        samples = noise.draw(x.value if key is None else key, variance, count, self.stochastic)
        if x.samples is not None:
            samples = samples + x.samples[:count]
        return Estimate(x.value, total(x.variance, variance), samples, x.bound)

    def round(
        self,
        x: Estimate,
        steps: Array | None = None,
        addend: Any = None,
        even: bool = False,
        alike: Array | None = None,
    ) -> Estimate:
        """Stores `x`.

        Args:
            steps: the variance of the op's inner roundings.
            addend: the value and variance of what was added to a larger stored number to give `x`.
            even: whether nothing suggests that `x` favours one side of the format's numbers.
            alike: where it is not zero, elements with the same number round alike.
        """
        format, size = self.format, np.abs(x.value)
        finite = self._note_range(size, x, steps)
        ulp = format.ulp(size)
        variance = np.square(ulp) * ((1 + self.stochastic) / 12)
        if x.exact and steps is None:
            # Here the error is known, and ties make it larger than on average.
            lost = np.abs(format.nearest(size) - size)
            if format.flushes:
                lost = np.where(size < format.smallest_normal, size, lost)
            if not (lost > 0).any() and not self.history.overflow:
                return x
            known = lost * (ulp - lost if self.stochastic else lost)
            variance = np.maximum(variance, known) * (lost > 0)
        elif addend is not None and not self.stochastic:
            variance = np.minimum(variance, np.square(addend[0]) + addend[1])
        if addend is not None and not self.stochastic:
            # The error follows from the addend alone, so that a bias moves a whole column.
            key = np.rint(8 * addend[0] / ulp)
            key = np.where(key == 0, addend[0], key)
        else:
            # Values within a sixteenth of an ULP round alike.
            key = (np.floor(size / ulp * 16) + 0.5) * np.copysign(ulp, x.value)
        if alike is not None:
            key = np.where(alike == 0, key, alike)
        variance, bound = total(variance, steps), None
        underflows = size < (format.smallest_normal if format.flushes else format.tiny)
        if underflows.any():
            variance = variance * ((size > 0) | (total(x.variance, steps, default=0) != 0))
            bound = self._underflow(size, underflows & (size > 0))
            if format.flushes:
                variance = variance + np.square(size * underflows)
        if size.size > 8 and (steps is not None if x.variance is None else _sharp(x.variance, ulp)):
            bound = total(bound, self._in_step(size, ulp))
        self.history.unit = max(self.history.unit, format.unit / (1 + even))
        self.history.computed = True
        out = self.disturbed(x, variance, key).loosened(bound)
        if finite:
            return out
        value, *errors = out.filled(fewest_samples(out))
        return Estimate.trimmed(value, *(np.where(np.isfinite(value), e, 0) for e in errors))

    def _in_step(self, size: Array, ulp: Array) -> Array | None:
        """The known errors of values that keep to one place between stored numbers, in a row or
        all together. A ramp's may, and so does a stored row that is scaled by almost one.
        """
        lost = self.format.nearest(size) - size
        errors = lost / ulp
        sums = errors.sum(-1, keepdims=True), np.square(errors).sum(-1, keepdims=True)

        def uneven(first: Array, second: Array, count: int) -> Array:
            """Five standard deviations from what uniform errors would give."""
            return (np.abs(first) > 5 * (count / 12) ** 0.5) | (
                second > count / 12 + 5 * (count / 180) ** 0.5
            )

        rows = uneven(*sums, size.shape[-1])
        others = size.size - size.shape[-1] * np.count_nonzero(rows)
        rows = rows | uneven(sums[0].sum(where=~rows), sums[1].sum(where=~rows), int(others))
        return np.abs(lost) * rows if rows.any() else None

    def _note_range(self, size: Array, x: Estimate, steps: Array | None) -> bool:
        """Returns whether all of `size` is finite."""
        peak = float(size.max(initial=0))
        finite = bool(np.isfinite(peak))
        if not finite:
            peak = _finite_peak(size)
        if self.format == HALF:
            self.history.half_peak = max(self.history.half_peak, peak)
            if not finite and self.lowering.arithmetic == "ipu" and np.isinf(size).any():
                self.history.may_overflow = HALF, np.inf
        if peak > self.format.largest / 2:
            furthest = _finite_peak(size + x.reach() + 6 * np.sqrt(total(steps, 0)))
            if self.format.nearest(np.float64(furthest)) > self.format.largest:
                self.history.may_overflow = self.format, furthest
            if self.format.nearest(np.float64(peak)) > self.format.largest:
                self.history.overflow = self.history.overflow or (self.format, peak)
        return finite

    @staticmethod
    def _underflow(size: Array, lost: Array) -> Array | None:
        """Values that vanish all err towards zero. It takes a good part of a row to show that."""
        columns = size.shape[-1] if size.ndim else 1
        enough = max(1, min(columns, size.size // columns) // 4)
        return size * lost if np.count_nonzero(lost) >= enough else None

    def operand(self, x: Any) -> Estimate:
        """A number in the formula may be held in the storage format, or in a wider one."""
        if isinstance(x, Estimate):
            return x
        value = np.asarray(x, np.float64)
        error = np.abs(self.format.nearest(value) - value)
        return Estimate(value, bound=error if error > 0 else None)

    def add(self, a: Any, b: Any, sign: int = 1) -> Estimate:
        a, b = self.operand(a), self.operand(b)
        right = b.value if sign > 0 else -b.value
        out = linear(a.value + right, (None, a), (None if sign > 0 else sign, b))
        steps = None
        for summed, bias in ((a, b), (b, a)):
            # A bias may go onto one shard, and then every addition between shards rounds it.
            if summed.hops and len(bias.shape) < len(summed.shape):
                steps = summed.hops * self.roundings(np.square(bias.value))
        left_is_smaller = np.abs(a.value) < np.abs(right)
        spreads = [np.square(x.reach(1)) if not x.exact else 0.0 for x in (a, b)]
        addend = np.where(left_is_smaller, a.value, right), np.where(left_is_smaller, *spreads)
        return self.round(out, steps, addend)

    def sub(self, a: Any, b: Any) -> Estimate:
        return self.add(a, b, -1)

    def mul(self, a: Any, b: Any) -> Estimate:
        a, b = self.operand(a), self.operand(b)
        out, both = linear(a.value * b.value, (b.value, a), (a.value, b)), None
        if a.variance is not None and b.variance is not None:
            # The product of the two errors matters near zero, and has heavy tails.
            both = 9 * a.variance * b.variance
        if a.bound is not None or b.bound is not None:
            out = out.loosened(a.reach(1) * b.reach(1) if not (a.exact or b.exact) else None)
        # A factor near a power of two leaves every product on the same side of a stored number.
        unit, even = self.format.unit, True
        for factor in (a.value, b.value):
            mantissas = np.abs(np.frexp(factor.flat[:: 1 + factor.size // 251])[0])
            near = (np.minimum(mantissas - 0.5, 1 - mantissas) < 4 * unit) & (mantissas > 0)
            even = even and 5 * np.count_nonzero(near) <= near.size
            # The number just below one is the worst, and shrinks products by 0.44 roundoffs.
            if 2 * np.count_nonzero(mantissas == 1 - unit) > mantissas.size:
                out = out.loosened(0.44 * unit * np.abs(out.value))
        return self.round(out, both, even=even)

    def div(self, a: Any, b: Any) -> Estimate:
        """Also as a product with the reciprocal, in float32 or as a constant."""
        if not isinstance(b, Estimate):
            inverse = self.operand(1 / np.float64(b))
            error = np.maximum(inverse.reach(), self.operand(b).reach() * np.square(inverse.value))
            return self.mul(a, Estimate(inverse.value, bound=error if error > 0 else None))
        a = self.operand(a)
        inverse = through(np.reciprocal, b, pole=True)
        if self.format.digits >= FLOAT.digits:
            inverse = self.to(self.format.unbounded).round(inverse)
        return self.round(linear(a.value / b.value, (inverse.value, a), (a.value, inverse)))

    def function(self, y: Estimate, steps: Array | None = None, **how: Any) -> Estimate:
        """Stores the result of an elementary function.

        `steps` is the sum of squares of what a lowering in several steps rounds on the way,
        each weighted by its effect on the result.
        """
        error = self.limits.function_error
        if self.format.digits >= FLOAT.digits:
            error = max(error, _LIBRARY_ERROR)
        if error:
            size = np.abs(y.value) if steps is None else np.maximum(np.abs(y.value), steps**0.5)
            y = y.loosened(error * self.format.unit * size)
        return self.round(y, None if steps is None else self.roundings(steps), **how)


def _sharp(variance: Array, ulp: Array) -> bool:
    """Whether most values are known far better than the format can store them."""
    step = 1 + ulp.size // 61
    fine = 256 * variance.flat[::step] < np.square(ulp.flat[::step])
    return bool(2 * np.count_nonzero(fine) > fine.size)


def _finite_peak(size: Array) -> float:
    return float(size.max(initial=0, where=np.isfinite(size)))


def through(function: Callable[..., Array], *operands: Estimate, pole: bool = False) -> Estimate:
    """A continuous function, unrounded. Its slope is the steeper secant over an operand's reach,
    which holds at kinks and flat points too. With `pole`, nothing is known that close to zero.
    """
    values = [x.value for x in operands]
    value, terms = np.asarray(function(*values)), []
    for i, x in enumerate(operands):
        if x.exact:
            continue
        reach = x.reach()
        up, down = (
            function(*values[:i], end, *values[i + 1 :])
            for end in (x.value + reach, x.value - reach)
        )
        slope = np.copysign(np.fmax(np.abs(up - value), np.abs(value - down)), up - down) / reach
        if not reach.all():
            slope = np.where(reach == 0, 0, slope)
        terms.append((np.where(reach > np.abs(x.value), np.inf, slope) if pole else slope, x))
    return linear(value, *terms)


def stepped(function: Callable[..., Array], *operands: Estimate) -> Estimate:
    """A function that is constant between jumps. Near one, either side is right."""
    values = [x.value for x in operands]
    value = np.asarray(function(*values), np.float64)
    jump = np.zeros(value.shape)
    for i, x in enumerate(operands):
        # Two operands may both be off, so one alone is moved further than its reach.
        for shift in () if x.exact else (x.reach(8), -x.reach(8)):
            moved = function(*values[:i], x.value + shift, *values[i + 1 :])
            jump = np.fmax(jump, np.abs(moved - value))
    return Estimate(value, bound=jump if jump.any() else None)
