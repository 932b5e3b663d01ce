"""The error of a matrix product. A large operand is widened a tile at a time."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from ipuverify._budget import noise, summation
from ipuverify._budget.arithmetic import Arithmetic
from ipuverify._budget.estimate import Estimate, fewest_samples, total
from ipuverify._budget.formats import FP8_DIGITS, HALF, Array
from ipuverify._budget.summation import Error

# Products between two roundings of half partials. The fp8 figure is that of the half kernels,
# which chips without fp8 units fall back on.
_PER_PASS, _PER_FP8_PASS = 16, 4
_TILE_ELEMENTS = 1 << 21


class _Side:
    """An operand as [..., vectors, contraction], and what is worked out once about it."""

    def __init__(self, x: Estimate, working: type) -> None:
        self.x, self.working = x, working

    @cached_property
    def narrow(self) -> Array:
        if self.x.stored is not None and self.working is np.float32:
            return self.x.stored.detach().float().numpy()
        return self.x.value.astype(self.working, copy=False)

    @cached_property
    def wide(self) -> Array:
        return self.x.value if self.x.stored is None else self.narrow.astype(np.float64, copy=False)

    @cached_property
    def squares(self) -> Array:
        return np.square(self.narrow)

    @cached_property
    def variance(self) -> Array | None:
        return None if self.x.variance is None else self.x.variance.astype(self.working)

    @cached_property
    def typical(self) -> tuple[Array, Array]:
        """Each vector's mean and variance, outliers aside."""
        some = self.wide[..., :: -(-self.x.shape[-1] // 256)]
        distance = np.abs(some - np.median(some, -1, keepdims=True))
        usual = ~(distance > 6 * np.median(distance, -1, keepdims=True))
        return some.mean(-1, where=usual, keepdims=True), some.var(-1, where=usual, keepdims=True)

    @cached_property
    def signed(self) -> bool:
        """Whether some vector is mostly of one sign."""
        some = np.sign(self.wide[..., :: -(-self.x.shape[-1] // 256)])
        return bool((np.abs(some.mean(-1)) > 0.3).any())

    @cached_property
    def twins(self) -> Array:
        """For each vector, how many of its first magnitudes occur twice."""
        ordered = np.sort(np.abs(self.narrow[..., :64]))
        return ((ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] > 0)).sum(-1)

    @cached_property
    def fits_fp8(self) -> bool:
        return not (np.frexp(self.narrow[..., :64])[0] * 2**FP8_DIGITS % 1).any()


def _dot(left: Array, right: Array) -> Array:
    return left @ right.swapaxes(-1, -2)


def _repetition(a: _Side, b: _Side, per_pass: int) -> Array | None:
    """`summation.repetition` of the likeliest pair of vectors, for all that are like them."""
    *batch, row = np.unravel_index(a.twins.argmax(), a.twins.shape)
    column = b.twins[tuple(batch)].argmax()
    products = a.wide[(*batch, row)] * b.wide[(*batch, column)]
    share = summation.repetition(np.add.reduceat(products, range(0, len(products), per_pass)))
    if not share:
        return None
    rows, columns = a.twins >= a.twins.max() / 2, b.twins >= b.twins[(*batch, column)] / 2
    return share * rows[..., :, None] * columns[..., None, :]


def _accumulated(ar: Arithmetic, a: _Side, b: _Side, pieces: Array, value: Array) -> Error:
    length, half_partials = a.x.shape[-1], ar.format == HALF and ar.lowering.partials == "float16"
    if ar.wide is ar or half_partials or value.size * length < 2**26:
        squares = _dot(a.squares, b.squares)
    else:
        # This accumulator hardly counts beside the stored result, so an upper bound will do.
        largest = np.maximum(b.narrow.max(-1, keepdims=True), -b.narrow.min(-1, keepdims=True))
        squares = _dot(a.squares.sum(-1, keepdims=True), np.square(largest))
    running = summation.running_square(pieces, value, squares)
    variance = ar.wide.roundings(((length - 1) * running + squares).astype(np.float64), length)
    accumulator, per_pass, steps = ar.wide, 1, length
    if half_partials:
        fp8 = ar.lowering.arithmetic == "ipu" and a.fits_fp8 and b.fits_fp8
        accumulator, per_pass = ar, _PER_FP8_PASS if fp8 else _PER_PASS
        steps = math.ceil(length / max(1, per_pass / ar.limits.pass_roundings))
        if steps > 1:
            # The last pass stores the result. Tiles that share a contraction round twice more.
            variance = variance + ar.roundings((steps + 1) * running, steps + 1)
            ar.may_reach(np.abs(pieces).sum(0) / 2 + np.abs(value) / 2 + 2 * np.sqrt(squares))
    if steps < 5 or steps * accumulator.format.unit < 0.05 * ar.format.unit:
        return Error(variance)
    repeated, signed = _repetition(a, b, per_pass), a.signed and b.signed
    if repeated is None and not signed:
        return Error(variance)
    ulp = accumulator.format.ulp((np.abs(value) + np.abs(pieces).sum(0)) / 2)
    bound = np.zeros(value.shape)
    if signed:
        (left, left_spread), (right, right_spread) = a.typical, b.typical
        spread = _dot(left_spread, right_spread + np.square(right))
        spread += _dot(np.square(left), right_spread)
        # The spreads are sampled, and the bound is steep in them.
        bound = summation.stall(ulp, steps, per_pass * _dot(left, right), 0.8 * per_pass * spread)
    if repeated is not None:
        ar.history.worst_case = True
        bound = np.maximum(bound, repeated * steps * ulp / 2)
    return Error(variance, summation.significant(bound, variance + ar.roundings(value**2)))


def _pieces(a: _Side, b: _Side, count: int) -> Array:
    left, right = a.wide, b.wide
    out = np.empty((count, *left.shape[:-1], right.shape[-2]))
    for piece, cut in zip(out, summation.cuts(left.shape[-1], count), strict=True):
        np.matmul(left[..., cut], right[..., cut].swapaxes(-1, -2), out=piece)
    return out


def _inherited(x: _Side, other: _Side, count: int) -> list[Any]:
    """What the errors of `x` do to the product: variance, samples, bound and new variance."""
    parts: list[Any] = [None] * 4
    if x.variance is not None and x.x.samples is not None:
        parts[0] = _dot(x.variance, other.squares)
        drawn, weights = x.x.samples[:count], other.narrow.astype(np.float32, copy=False)
        if weights.ndim == 2:  # one tall product beats a batch of short ones
            drawn = drawn.reshape(-1, drawn.shape[-1])
        parts[1] = _dot(drawn, weights).reshape(count, *parts[0].shape)
    if x.x.bound is not None:
        # A systematic error may act as a gain or as an offset. Beyond that it knows nothing of
        # the other operand's signs, and averages out like a random one.
        as_gain = _dot(np.copysign(x.x.bound, x.x.value), other.wide)
        parts[2] = np.maximum(np.abs(as_gain), np.abs(_dot(x.x.bound, other.wide)))
        parts[3] = _dot(np.square(x.x.bound), other.squares) / 3
    return parts


def _tile(ar: Arithmetic, a: _Side, b: _Side, count: int) -> list[Any]:
    """Value, variance, samples and bound before any rounding, and the variance of inner ones."""
    length = a.x.shape[-1]
    splits = ar.lowering.splits(length)
    # Even unsharded, a few real pieces show a running sum that rises and then cancels.
    looks = 1 if length < 16 or max(splits, default=0) >= 4 else 4
    pieces = {n: _pieces(a, b, n) for n in {*splits, max(looks, *splits, 1)}}
    value = pieces[max(pieces)].sum(0)
    pieces = {n: each.astype(a.working, copy=False) for n, each in pieces.items()}
    error, rough = Error(np.zeros(value.shape)), value.astype(a.working, copy=False)
    for shards in splits:
        error |= summation.between_shards(ar, pieces[shards], rough)
    error = error.then(_accumulated(ar, a, b, pieces[max(pieces)], rough))
    from_b = (None if p is None else p.swapaxes(-1, -2) for p in _inherited(b, a, count))
    variance, samples, bound, steps = map(total, _inherited(a, b, count), from_b)
    if a.variance is not None and b.variance is not None:
        steps = total(steps, 9 * _dot(a.variance, b.variance))
    return [value, variance, samples, total(bound, error.bound), total(steps, error.variance)]


def _transposed(x: Estimate) -> Estimate:
    return x.moved(lambda part: part.swapaxes(-1, -2))


def matmul(ar: Arithmetic, a: Estimate, b: Estimate) -> Estimate:
    """[..., m, k] by [..., k, n], with the same leading sizes."""
    length, shape = a.shape[-1], (*a.shape[:-1], b.shape[-1])
    if not length or 0 in shape:
        return Estimate(np.zeros(shape))
    if math.prod(a.shape) > max(math.prod(b.shape), _TILE_ELEMENTS):
        return _transposed(matmul(ar, _transposed(b), _transposed(a)))
    ar.history.reduction = max(ar.history.reduction, length)
    # Squares of float16 numbers, and products of those, stay within float32's range.
    working = np.float32 if ar.format == HALF else np.float64
    count = min(
        (noise.affordable(x.value, math.prod(shape) * length) for x in (a, b) if not x.exact),
        default=0,
    )
    count, left = min(count, fewest_samples(a, b)), _Side(a, working)
    width = max(128, _TILE_ELEMENTS // (length * math.prod(shape[:-2])))
    tiles = []
    for cut in summation.cuts(shape[-1], -(-shape[-1] // width)):
        columns = b.moved(lambda part, cut=cut: part[..., cut].swapaxes(-1, -2))  # type: ignore[misc]
        tiles.append(_tile(ar, left, _Side(columns, working), count))
    value, variance, samples, bound, steps = (_joined(tiles, i) for i in range(5))
    variance = None if variance is None else variance.astype(np.float64)
    out = ar.round(Estimate(value, variance, samples, bound), steps, even=True)
    hops = max(ar.lowering.splits(length), default=1) - 1
    return Estimate(out.value, out.variance, out.samples, out.bound, hops)


def _joined(tiles: list[list[Any]], part: int) -> Any:
    if len(tiles) == 1 or all(tile[part] is None for tile in tiles):
        return tiles[0][part]
    return np.concatenate([total(t[part], default=np.zeros(t[0].shape)) for t in tiles], -1)
