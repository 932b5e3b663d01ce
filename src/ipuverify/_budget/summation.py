"""The error of adding many terms: in an accumulator, and between shards."""

from typing import NamedTuple

import numpy as np

from ipuverify._budget.arithmetic import Arithmetic
from ipuverify._budget.estimate import Estimate, total
from ipuverify._budget.formats import Array

# A running sum passes through many mantissas, where ulp^2 / 12 averages 0.54 of its largest value.
# One that a first large term holds in place does not, hence the margin.
_MANTISSAS = 0.8


class Error(NamedTuple):
    variance: Array
    bound: Array | None = None

    def __or__(self, other: "Error") -> "Error":
        """Either of two lowerings."""
        bounds = [bound for bound in (self.bound, other.bound) if bound is not None]
        bound = np.maximum(bounds[0], bounds[-1]) if bounds else None
        return Error(np.maximum(self.variance, other.variance), bound)

    def then(self, other: "Error") -> "Error":
        return Error(self.variance + other.variance, total(self.bound, other.bound))


def cuts(length: int, count: int) -> list[slice]:
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def running_square(pieces: Array, value: Array, squares: Array) -> Array:
    """The mean square of the running sum: over the real `pieces`, from either end, or in a random
    order of terms whose squares sum to `squares`.
    """
    whole, end, forward, backward = np.square(value), 0.0, 0.0, 0.0
    for piece in pieces[:-1]:
        end = end + piece
        forward, backward = forward + np.square(end), backward + np.square(value - end)
    real = (np.maximum(forward, backward) + whole / 2) / len(pieces)
    return _MANTISSAS * np.maximum(real, whole / 3 + squares / 2)


def stall(ulp: Array, steps: int, mean: Array, variance: Array) -> Array:
    """Increments that differ by less than the sum's `ulp` all round the same way."""
    alike = np.exp(-2 * np.pi**2 * variance / np.square(ulp))
    return steps * np.minimum(ulp / 2, 2 * np.abs(mean)) * alike


def repetition(terms: Array) -> Array:
    """What share of the worst-case error a sum along the last axis gets from repeated terms.

    Equal terms round alike and opposite ones cancel. Zero unless the usual term has a twin.
    """
    length = terms.shape[-1]
    rows = terms.reshape(-1, length)
    ordered = np.take_along_axis(rows, np.argsort(np.abs(rows), -1), -1)
    starts = np.ones(rows.shape, bool)
    starts[:, 1:] = np.abs(ordered[:, 1:]) != np.abs(ordered[:, :-1])
    first = np.flatnonzero(starts)
    net = np.add.reduceat(np.sign(ordered).ravel(), first)
    pairs = np.bincount(first // length, np.square(net)) - np.count_nonzero(rows, -1)
    # Six standard deviations of a uniform error are 3.5 times its largest value.
    share = np.minimum(1, 3.5 * np.sqrt(np.maximum(pairs, 0)) / length) * (pairs >= 2 * length)
    return share.reshape(terms.shape[:-1])


def significant(bound: Array, variance: Array) -> Array | None:
    return bound if (np.square(bound) > 0.01 * variance).any() else None


def between_shards(ar: Arithmetic, pieces: Array, value: Array, stored: bool = True) -> Error:
    """Each shard's sum is rounded, if it is `stored`, and they are added in any order in the
    storage format. The rounding of the total is left to the caller.
    """
    count, sizes = len(pieces), np.abs(pieces)
    squares = np.einsum("i...,i...->...", pieces, pieces)
    largest, highest = sizes.max(0), (np.abs(value) + sizes.sum(0)) / 2
    ar.may_reach(highest)
    # The worst order starts at the largest piece, and takes all of one sign first.
    running = (np.square(largest + highest) - largest * highest) / 3
    hops = count - 2
    variance = hops * np.minimum(ar.roundings(running, 1), ar.rounding(highest))
    if stored:
        variance = variance + ar.rounding(sizes).sum(0) * (largest > 0)
    if hops < 1:
        return Error(variance)
    mean = (value - np.copysign(largest, value)) / (count - 1)
    spread = np.maximum((squares - np.square(largest)) / (count - 1) - np.square(mean), 0)
    alike = spread < np.square(2 * ar.format.unit * highest)
    # Among a few pieces two are alike now and then by chance, which the variance covers.
    if np.count_nonzero(alike) * max(2, min(value.shape, default=1)) < value.size / 2:
        return Error(variance)
    bound = stall(ar.format.ulp(highest), hops + stored, mean, spread)
    return Error(variance, significant(bound, variance))


def _accumulated(ar: Arithmetic, terms: Array, value: Array) -> Error:
    """One term after another along the last axis, in float32."""
    length, wide = terms.shape[-1], ar.wide
    pieces = _pieces(terms, min(length, 8))
    # Vector lanes keep even and odd terms apart, which may have opposite signs.
    lanes = np.square(2 * terms[..., ::2].sum(-1) - value) / 12
    running = running_square(pieces, value, np.einsum("...i,...i->...", terms, terms))
    variance = wide.roundings((length - 1) * np.maximum(running, lanes))
    if length < 8 or length * wide.format.unit < 0.05 * ar.format.unit:
        return Error(variance)
    ulp = wide.format.ulp((np.abs(value) + np.abs(pieces).sum(0)) / 2)
    absorbed = np.abs((terms * (np.abs(terms) <= ulp[..., None] / 2)).sum(-1))
    repeated = repetition(terms)
    ar.history.worst_case |= bool(repeated.any())
    alike = stall(ulp, length, value / length, terms.var(-1))
    bound = np.maximum(np.maximum(absorbed, alike), repeated * length * ulp / 2)
    return Error(variance, significant(bound, variance))


def _pieces(terms: Array, count: int) -> Array:
    starts = [cut.start for cut in cuts(terms.shape[-1], count)]
    return np.moveaxis(np.add.reduceat(terms, starts, -1), -1, 0)


def sum_last(ar: Arithmetic, x: Estimate, divisor: float = 1) -> Estimate:
    """The sum over the last axis, which is kept. It may be divided before or after it is stored."""
    length, terms = x.shape[-1], x.value / divisor
    ar.history.reduction = max(ar.history.reduction, length)
    value = terms.sum(-1)
    out = Estimate(
        value,
        None if x.variance is None else x.variance.sum(-1) / divisor**2,
        None if x.samples is None else x.samples.sum(-1) / np.float32(divisor),
        None if x.bound is None else x.bound.sum(-1) / divisor,
    )
    splits = ar.lowering.splits(length)
    if length < 3 and divisor == 1:
        return ar.round(out).reshaped((*value.shape, 1))
    error = Error(np.zeros(value.shape))
    for count in splits:
        pieces = _pieces(terms, count)
        error |= between_shards(ar, pieces, value, stored=count < length or divisor != 1)
        if count == length:
            ar.may_reach(divisor * (np.abs(value) + np.abs(pieces).sum(0)) / 2)
    if length:
        error = error.then(_accumulated(ar, terms, value))
    if np.frexp(divisor)[0] != 0.5:
        # The sum is stored first, or the reciprocal of the count is rounded.
        reciprocal = ar.wide.operand(1 / np.float64(divisor)).reach() * np.abs(value * divisor)
        rounded = ar.roundings(np.square(value))
        error = error.then(Error(rounded, significant(reciprocal, rounded)))
    return ar.round(out.loosened(error.bound), error.variance).reshaped((*value.shape, 1))
