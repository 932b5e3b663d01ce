"""Ops that choose between values, and casts. On noisy operands a choice may go either way."""

from functools import partial
from typing import Any

import numpy as np

from ipuverify._budget.arithmetic import Arithmetic, stepped, through
from ipuverify._budget.estimate import Estimate, linear
from ipuverify._budget.formats import FP8_DIGITS, Array
from ipuverify._budget.rules.table import EXACT, RULES, along, rule


def _stored(ar: Arithmetic, x: Any) -> Estimate:
    """A number that an op passes through, such as a limit of `clamp`, ends up in storage."""
    return x if isinstance(x, Estimate) else Estimate(ar.format.nearest(np.asarray(x, np.float64)))


def _applied(how: Any, function: Any, ar: Arithmetic, *operands: Any, **options: Any) -> Estimate:
    if options:
        raise NotImplementedError
    return how(function, *(_stored(ar, x) for x in operands))


def _logical(function: Any, ar: Arithmetic, *operands: Any) -> Estimate:
    return _applied(stepped, lambda *values: function(*(v > 0.5 for v in values)), ar, *operands)


_KINKED = {
    "abs": np.abs,
    "relu": partial(np.maximum, 0),
    **dict.fromkeys(("maximum", "clamp_min"), np.maximum),
    **dict.fromkeys(("minimum", "clamp_max"), np.minimum),
}
_JUMPING = {
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "sign", "isnan", "isinf")},
    **{"round": np.rint, "sgn": np.sign, "eq": np.equal, "ne": np.not_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "lt": np.less, "le": np.less_equal},
}
RULES.update({name: partial(_applied, through, f) for name, f in _KINKED.items()})
RULES.update({name: partial(_applied, stepped, f) for name, f in _JUMPING.items()})
for _name in ("and", "or", "xor", "not"):
    RULES[f"logical_{_name}"] = partial(_logical, getattr(np, f"logical_{_name}"))
    RULES[f"bitwise_{_name}"] = RULES[f"logical_{_name}"]
EXACT.update(_KINKED, _JUMPING)


@rule("neg", exact=True)
def neg(ar: Arithmetic, x: Estimate) -> Estimate:
    return linear(-x.value, (-1, x))


@rule("clamp", exact=True)
def clamp(ar: Arithmetic, x: Estimate, min: Any = None, max: Any = None) -> Estimate:
    low, high = -np.inf if min is None else min, np.inf if max is None else max
    return _applied(through, np.clip, ar, x, low, high)


rule("hardtanh", exact=True)(lambda ar, x, low=-1, high=1: clamp(ar, x, low, high))


@rule("where", exact=True)
def where(ar: Arithmetic, condition: Estimate, a: Any, b: Any) -> Estimate:
    a, b, chosen = _stored(ar, a), _stored(ar, b), condition.value != 0
    out = linear(np.where(chosen, a.value, b.value), (chosen, a), (~chosen, b))
    if condition.bound is None:
        return out
    gap = np.abs(a.value - b.value) + a.reach() + b.reach()
    return out.loosened(np.where(condition.bound > 0, gap, 0))


@rule("masked_fill", exact=True)
def masked_fill(ar: Arithmetic, x: Estimate, mask: Estimate, value: Any) -> Estimate:
    return where(ar, mask, value, x)


@rule("threshold_backward", exact=True)
def threshold_backward(ar: Arithmetic, grad: Estimate, x: Estimate, threshold: float) -> Estimate:
    """A ReLU's output does not show how close to zero its input came, but its error does."""
    near = np.abs(x.value - threshold) < x.reach(48 if x.value.min(initial=0) >= 0 else 8)
    return where(ar, Estimate(x.value > threshold, bound=near if near.any() else None), grad, 0)


def extreme(x: Estimate, sign: int = 1) -> tuple[Estimate, Estimate]:
    """The largest element along the last axis, or the smallest for a `sign` of -1, and where."""
    index = np.argmax(sign * x.value, -1, keepdims=True)
    out = x.moved(
        lambda part: np.take_along_axis(part, index[(None,) * (part.ndim - index.ndim)], -1)
    )
    if x.exact:
        return out, Estimate(index.astype(np.float64))
    beyond = sign * (x.value - out.value) + x.reach()
    np.put_along_axis(beyond, index, -np.inf, -1)
    rival = beyond.max(-1, keepdims=True)
    # A rival within reach may win. It then brings its own error, and can only go one way.
    open_ = rival + out.reach() > 0
    if not open_.any():
        return out, Estimate(index.astype(np.float64))
    either = Estimate(index.astype(np.float64), bound=open_ * float(x.shape[-1]))
    return out.loosened(np.maximum(rival, 0) * open_), either


def _extremes(
    sign: int, parts: Any, ar: Arithmetic, x: Estimate, dim: Any = None, *a: Any, **k: Any
) -> Any:
    if isinstance(dim, Estimate):
        return through(np.maximum if sign > 0 else np.minimum, x, dim)
    merged, back = along(x, dim, *a, **k)
    found = tuple(map(back, extreme(merged, sign)))
    return found[0] if parts is None and dim is None else found if parts is None else found[parts]


for _name, _sign in (("max", 1), ("min", -1)):
    for _prefix, _part in (("", None), ("a", 0), ("arg", 1)):
        rule(_prefix + _name, exact=True)(partial(_extremes, _sign, _part))


def _saturated(ar: Arithmetic, x: Array) -> Array:
    """fp8 has no infinity. An IPU clamps finite values that overflow; torch gives NaN."""
    rounded, top = ar.format.nearest(x), ar.format.largest
    beyond = np.copysign(top, x) if ar.lowering.arithmetic == "ipu" else np.nan
    return np.where(np.isinf(x), np.nan, np.where(np.abs(rounded) > top, beyond, rounded))


def cast(ar: Arithmetic, x: Estimate) -> Estimate:
    """To a format that cannot hold all of the source's values."""
    history, fp8 = ar.history, ar.format.digits <= FP8_DIGITS
    if fp8 and not ar.stochastic:
        # Quantising is a step of the formula, whose error is not the implementation's.
        return stepped(partial(_saturated, ar), x)
    if history.cast == ar.format and not history.computed:
        return x
    if fp8:
        fits = np.abs(x.value) <= ar.format.largest
        value = np.where(fits, x.value, _saturated(ar, x.value))
        x = Estimate(value, x.variance, x.samples, x.bound)
    out = ar.round(x)
    if x.exact:
        history.cast, history.computed = ar.format, False
    return out
