"""Norms and softmax, as separately rounded steps. A fused kernel only errs less."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ipuverify._budget.arithmetic import Arithmetic
from ipuverify._budget.estimate import Estimate
from ipuverify._budget.rules.elementwise import power, rsqrt
from ipuverify._budget.rules.reductions import mean_last, moments, total
from ipuverify._budget.rules.selection import extreme
from ipuverify._budget.rules.table import RULES, along, rule
from ipuverify._budget.summation import sum_last

Optional = Estimate | None


def _rows(x: Any, normalized: Sequence[int]) -> Any:
    """With the normalised axes as one."""
    lead = x and x.shape[: len(x.shape) - len(normalized)]
    return x and x.reshaped((*lead, math.prod(x.shape[len(lead) :])))


def _inverse_root(ar: Arithmetic, variance: Estimate, eps: float) -> Estimate:
    return rsqrt(ar, ar.to(ar.format.unbounded).add(variance, eps))


def _whitened(ar: Arithmetic, x: Estimate, eps: float) -> tuple[Estimate, ...]:
    mean, centred, variance = moments(ar, x)
    scale = _inverse_root(ar, variance, eps)
    # torch computes x * scale - mean * scale, in float32.
    apart = ar.wide.roundings(np.square(scale.value) * (x.value**2 + mean.value**2))
    return ar.disturbed(ar.mul(centred, scale), apart, x.value), mean, scale


def _affine(ar: Arithmetic, x: Estimate, gain: Optional, bias: Optional = None) -> Estimate:
    x = x if gain is None else ar.mul(x, gain)
    return x if bias is None else ar.add(x, bias)


@rule("native_layer_norm")
def layer_norm(
    ar: Arithmetic, x: Estimate, shape: Sequence[int], gain: Optional, bias: Optional, eps: float
) -> tuple[Estimate, ...]:
    y, mean, scale = _whitened(ar, _rows(x, shape), eps)
    kept = (*mean.shape[:-1], *[1] * len(shape))
    return _affine(ar, y.reshaped(x.shape), gain, bias), mean.reshaped(kept), scale.reshaped(kept)


@rule("native_group_norm")
def group_norm(ar: Arithmetic, x: Estimate, gain: Any, bias: Any, *sizes: Any) -> tuple[Any, ...]:
    batch, channels, area, groups, eps = sizes
    y, *statistics = _whitened(ar, x.reshaped((batch, groups, channels * area // groups)), eps)
    gain, bias = (p and p.reshaped((channels, 1)) for p in (gain, bias))
    y = _affine(ar, y.reshaped((batch, channels, area)), gain, bias)
    return y.reshaped(x.shape), *(each.reshaped((batch, groups)) for each in statistics)


@rule("native_layer_norm_backward")
def layer_norm_backward(
    ar: Arithmetic, grad: Estimate, x: Estimate, shape: Sequence[int], *saved: Any
) -> tuple[Estimate, ...]:
    mean, scale, gain = (_rows(each, shape) for each in saved[:3])
    grad, rows = _rows(grad, shape), _rows(x, shape)
    whitened, scaled = ar.mul(ar.sub(rows, mean), scale), _affine(ar, grad, gain)
    along_x = ar.mul(whitened, mean_last(ar, ar.mul(scaled, whitened)))
    dx = ar.mul(ar.sub(ar.sub(scaled, along_x), mean_last(ar, scaled)), scale)
    # torch expands the differences from the mean, in float32, and the products then cancel.
    offset = np.square(mean.value * scale.value)
    size = np.square(scaled.value * scale.value).mean(-1, keepdims=True)
    dx = ar.disturbed(dx, ar.wide.roundings(2 * offset * size * (1 + whitened.value**2)))
    apart = ar.wide.roundings(2 * offset * np.square(grad.value))
    terms = ar.disturbed(ar.mul(grad, whitened), apart, rows.value), grad
    by_row = (each.reshaped((math.prod(each.shape[:-1]), each.shape[-1])) for each in terms)
    return dx.reshaped(x.shape), *(_over_rows(ar, each).reshaped(shape) for each in by_row)


def _over_rows(ar: Arithmetic, x: Estimate) -> Estimate:
    """torch's CPU kernel keeps this running sum in the storage format, where an IPU does not."""
    out = total(ar, x, 0)
    if ar.lowering.arithmetic == "ipu":
        return out
    running = np.square(x.value.cumsum(0))
    out = ar.disturbed(out, ar.roundings(running.sum(0), len(running)), running[-1] + 1)
    ulp = ar.format.ulp(np.sqrt(running.max(0)))
    alike = np.exp(-2 * np.pi**2 * x.value.var(0) / np.square(ulp))
    return out.loosened((len(running) - 1) * ulp / 2 * alike)


@rule("_fused_rms_norm")
def rms_norm(ar: Arithmetic, x: Estimate, shape: Sequence[int], gain: Optional, eps: Any) -> Any:
    rows, wide = _rows(x, shape), ar.wide
    eps = 2 * wide.format.unit if eps is None else eps
    scale = _inverse_root(wide, mean_last(wide, power(wide, rows, 2)), eps)
    y = _affine(ar, ar.mul(rows, scale).reshaped(x.shape), gain)
    return y, scale.reshaped((*scale.shape[:-1], *[1] * len(shape)))


def _last(x: Estimate, dim: int) -> tuple[Estimate, Callable[[Estimate], Estimate]]:
    """`x` with `dim` as its last axis, and the way back."""
    axis = dim % len(x.shape) - len(x.shape) if x.shape else -1
    return along(x, dim)[0], lambda y: y.moved(lambda p: np.moveaxis(p, -1, axis)).reshaped(x.shape)


def _exponentials(ar: Arithmetic, x: Estimate) -> tuple[Estimate, ...]:
    """The largest element, the others less that, their exponentials, and the sum of those."""
    # Any shift gives the same result, so the error of this one does not matter.
    top = extreme(Estimate(x.value))[0]
    shifted = ar.to(ar.format.unbounded).sub(x, top)
    powers = RULES["exp"](ar, shifted)
    return top, shifted, powers, sum_last(ar.to(ar.format.unbounded), powers)


@rule("_softmax")
def softmax(ar: Arithmetic, x: Estimate, dim: int, half_to_float: bool = False) -> Estimate:
    x, back = _last(x, dim)
    *_, powers, whole = _exponentials(ar, x)
    return back(ar.mul(powers, RULES["reciprocal"](ar, whole)))


@rule("_log_softmax")
def log_softmax(ar: Arithmetic, x: Estimate, dim: int, half_to_float: bool = False) -> Estimate:
    x, back = _last(x, dim)
    _, shifted, _, whole = _exponentials(ar, x)
    return back(ar.sub(shifted, RULES["log"](ar, whole)))


@rule("logsumexp")
def logsumexp(ar: Arithmetic, x: Estimate, dim: Any, keepdim: bool = False) -> Estimate:
    x, back = along(x, dim, keepdim)
    top, *_, whole = _exponentials(ar, x)
    return back(ar.add(RULES["log"](ar, whole), top))


@rule("_softmax_backward_data")
def softmax_backward(ar: Arithmetic, grad: Estimate, y: Estimate, dim: int, dtype: Any) -> Any:
    weighted = ar.mul(grad, y)
    return ar.sub(weighted, ar.mul(y, total(ar, weighted, dim, True)))


@rule("_log_softmax_backward_data")
def log_softmax_backward(ar: Arithmetic, grad: Estimate, y: Estimate, dim: int, dtype: Any) -> Any:
    return ar.sub(grad, ar.mul(RULES["exp"](ar, y), total(ar, grad, dim, True)))
