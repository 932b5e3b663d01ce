"""Matrix products, sums and what is made of them."""

import math
from typing import Any

import numpy as np

from ipuverify._budget.arithmetic import Arithmetic, through
from ipuverify._budget.estimate import Estimate, linear
from ipuverify._budget.matmul import matmul
from ipuverify._budget.rules.elementwise import power, scaled, sqrt
from ipuverify._budget.rules.selection import extreme
from ipuverify._budget.rules.table import RULES, along, rule
from ipuverify._budget.summation import sum_last


@rule("mm", "bmm", "mv", "dot", "vdot")
def product(ar: Arithmetic, a: Estimate, b: Estimate) -> Estimate:
    if len(b.shape) > 1:
        return matmul(ar, a, b)
    rows = a.reshaped((math.prod(a.shape[:-1]), a.shape[-1]))
    return matmul(ar, rows, b.reshaped((*b.shape, 1))).reshaped(a.shape[:-1])


@rule("addmm", "baddbmm", "addmv")
def biased_product(
    ar: Arithmetic, bias: Estimate, a: Estimate, b: Estimate, beta: float = 1, alpha: float = 1
) -> Estimate:
    y = scaled(ar, product(ar, a, b), alpha)
    if beta == 0:
        return y
    out = ar.add(y, scaled(ar, bias, beta))
    # The accumulator may start at the bias.
    return ar.disturbed(out, ar.wide.roundings(a.shape[-1] * np.square(beta * bias.value)))


CONTRACTIONS = {name for name in RULES if RULES[name] in (product, biased_product)}


def mean_last(ar: Arithmetic, x: Estimate, correction: float = 0) -> Estimate:
    return sum_last(ar, x, max(x.shape[-1] - correction, 0))


@rule("sum")
def total(ar: Arithmetic, x: Estimate, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    merged, back = along(x, dim, keepdim)
    return back(sum_last(ar, merged))


@rule("mean")
def mean(ar: Arithmetic, x: Estimate, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    merged, back = along(x, dim, keepdim)
    return back(mean_last(ar, merged))


@rule("prod")
def prod(ar: Arithmetic, x: Estimate, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    """In any order, storing every partial product."""
    x, back = along(x, dim, keepdim)
    padded = np.pad(x.value, [(0, 0)] * (len(x.shape) - 1) + [(1, 1)], constant_values=1)
    before, after = np.cumprod(padded, -1), np.cumprod(padded[..., ::-1], -1)[..., ::-1]
    terms = linear(x.value, (before[..., :-2] * after[..., 2:], x))
    errors = terms.moved(lambda part: part.sum(-1))
    y = Estimate(before[..., -1], errors.variance, errors.samples, errors.bound)
    steps, highest = max(x.shape[-1] - 2, 0), np.maximum(np.abs(x.value), 1).prod(-1)
    ar.may_reach(highest)
    # The small factors may come first and underflow, and equal factors round alike.
    lowest = np.abs(y.value) / highest
    underflow = (
        highest * ar.format.smallest_normal * (lowest > 0) * (lowest < ar.format.smallest_normal)
    )
    squares = steps * (np.square(y.value) + np.square(underflow))
    y = y.loosened(np.minimum(underflow, np.abs(y.value)) if ar.format.flushes else None)
    return back(ar.round(y, ar.roundings(squares) if steps else None))


@rule("cumsum")
def cumsum(ar: Arithmetic, x: Estimate, dim: int, **_: Any) -> Estimate:
    if not x.shape:
        return x
    x.value  # noqa: B018 - numpy from here on
    axis = dim % len(x.shape) - len(x.shape)
    sums = x.moved(lambda part: part.cumsum(axis))
    # Each step's error stays in all later sums, and steps of one size round alike.
    return ar.round(sums.loosened(np.abs(sums.value).cumsum(axis) * ar.wide.format.unit))


def moments(ar: Arithmetic, x: Estimate, correction: float = 0) -> tuple[Estimate, ...]:
    """The mean along the last axis, the differences from it, and the variance.

    Squares have the precision of the storage format and the range of float32.
    """
    loose = ar.to(ar.format.unbounded)
    average = mean_last(ar, x)
    centred = ar.sub(x, average)
    variance = mean_last(loose, power(loose, centred, 2), correction)
    spread = np.abs(average.value) * np.sqrt(variance.value)
    if ar.lowering.variance == "stable":
        # Welford's update carries the rounding of its running mean into the variance.
        return average, centred, ar.disturbed(variance, ar.wide.roundings(4 * spread**2), spread)
    squares = mean_last(ar.wide, power(ar.wide, x, 2))
    gap = ar.wide.sub(squares, power(ar.wide, average, 2))
    scale = x.shape[-1] / (x.shape[-1] - correction)
    return average, centred, linear(variance.value, (None, variance), (scale, gap))


@rule("var_mean")
def var_mean(
    ar: Arithmetic, x: Estimate, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> tuple[Estimate, Estimate]:
    merged, back = along(x, dim, keepdim)
    average, _, variance = moments(ar, merged, 1 if correction is None else correction)
    return back(ar.round(variance)), back(average)


@rule("std_mean")
def std_mean(
    ar: Arithmetic, x: Estimate, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> tuple[Estimate, Estimate]:
    merged, back = along(x, dim, keepdim)
    average, _, variance = moments(ar, merged, 1 if correction is None else correction)
    return back(sqrt(ar, variance)), back(average)


RULES["var"] = lambda *args, **kwargs: var_mean(*args, **kwargs)[0]
RULES["std"] = lambda *args, **kwargs: std_mean(*args, **kwargs)[0]


@rule("linalg_vector_norm")
def norm(
    ar: Arithmetic, x: Estimate, ord: float = 2, dim: Any = None, keepdim: bool = False, **_: Any
) -> Estimate:
    sizes, back = along(through(np.abs, x), dim, keepdim)
    if math.isinf(ord):
        return back(extreme(sizes, int(np.sign(ord)))[0])
    if ord == 0:
        raise NotImplementedError
    loose = ar.to(ar.format.unbounded)
    return back(power(ar, sum_last(loose, power(loose, sizes, ord)), 1 / ord))
