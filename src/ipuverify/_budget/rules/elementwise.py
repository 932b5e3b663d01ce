"""Arithmetic, elementary functions and activations, with their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ipuverify._budget.arithmetic import Arithmetic, stepped, through
from ipuverify._budget.estimate import Estimate, linear
from ipuverify._budget.formats import FLOAT, HALF, Array
from ipuverify._budget.rules.table import RULES, rule

# The bound on a tail that a kernel may lose altogether, in units of its value. A zero uses half.
_LOST = 2


def in_float64(name: str, *args: Any, **kwargs: Any) -> Callable[..., Array]:
    """torch's own kernel for an op, as a function of numpy arrays."""
    op = getattr(torch.ops.aten, name)

    def function(*values: Array) -> Array:
        tensors = (torch.from_numpy(np.require(value, requirements="W")) for value in values)
        return op(*tensors, *args, **kwargs).numpy()

    return function


def scaled(ar: Arithmetic, x: Any, factor: float) -> Any:
    return x if factor == 1 else ar.mul(x, factor)


RULES.update(
    add=lambda ar, a, b, alpha=1: ar.add(a, scaled(ar, b, alpha)),
    sub=lambda ar, a, b, alpha=1: ar.sub(a, scaled(ar, b, alpha)),
    rsub=lambda ar, a, b, alpha=1: ar.sub(b, scaled(ar, a, alpha)),
    mul=Arithmetic.mul,
    addcmul=lambda ar, x, a, b, value=1: ar.add(x, ar.mul(scaled(ar, a, value), b)),
    addcdiv=lambda ar, x, a, b, value=1: ar.add(x, ar.div(scaled(ar, a, value), b)),
    reciprocal=lambda ar, x: ar.round(through(np.reciprocal, x, pole=True)),
    tanh_backward=lambda ar, grad, y: ar.mul(grad, ar.sub(1, ar.mul(y, y))),
    sigmoid_backward=lambda ar, grad, y: ar.mul(ar.mul(grad, ar.sub(1, y)), y),
)


@rule("div")
def div(ar: Arithmetic, a: Any, b: Any, rounding_mode: str | None = None) -> Estimate:
    if rounding_mode is None:
        return ar.div(a, b)
    return stepped(np.floor if rounding_mode == "floor" else np.trunc, ar.div(a, b))


@rule("lerp")
def lerp(ar: Arithmetic, start: Estimate, end: Estimate, weight: Any) -> Estimate:
    """As (1 - w) start + w end, or as start + w (end - start)."""
    rest = ar.sub(1, weight) if isinstance(weight, Estimate) else 1 - weight
    out = ar.add(ar.mul(start, rest), ar.mul(end, weight))
    step = ar.operand(weight).value * (end.value - start.value)
    return ar.disturbed(out, ar.roundings(2 * np.square(step)), step)


@rule("sqrt")
def sqrt(ar: Arithmetic, x: Estimate) -> Estimate:
    # Below zero the secant ends at zero: a sum of squares cannot be pushed under it.
    return ar.round(through(lambda v: np.sqrt(np.where(x.value < 0, v, np.maximum(v, 0))), x))


@rule("rsqrt")
def rsqrt(ar: Arithmetic, x: Estimate) -> Estimate:
    """In one step, or as the reciprocal of a stored root."""
    y = through(lambda v: 1 / np.sqrt(v), x, pole=True)
    # Refining a float32 estimate leaves up to a roundoff, mostly on one side.
    refined = FLOAT.unit * y.value if ar.format == FLOAT else None
    return ar.round(y.loosened(refined), ar.roundings(np.square(y.value)))


@rule("pow")
def power(ar: Arithmetic, base: Any, exponent: Any) -> Estimate:
    if not isinstance(exponent, Estimate):
        if exponent in (0.5, -0.5):
            return (sqrt if exponent > 0 else rsqrt)(ar, base)
        if exponent in (-2, -1, 0, 1, 2, 3, 4):
            y = through(lambda v: v**exponent, base, pole=exponent < 0)
            products = {-2: 1, 3: 1, 4: 4}.get(exponent)
            return ar.round(y, ar.roundings(products * y.value**2) if products else None)
    y = through(np.power, ar.operand(base), ar.operand(exponent))
    return ar.function(y)


def _elementary(name: str, ar: Arithmetic, x: Estimate, pole: bool = False) -> Estimate:
    y = through(in_float64(name), x, pole=pole)
    if name in ("sin", "cos") and (lost := x.reach() > 1).any():  # no secant follows a whole wave
        y = y.loosened(2.0 * lost)
    return ar.function(y)


for _name in "exp exp2 expm1 log1p tanh erf erfc sin cos sinh cosh atan asinh".split():
    RULES[_name] = partial(_elementary, _name)
for _name in ("log", "log2", "log10"):
    RULES[_name] = partial(_elementary, _name, pole=True)


def _near_a_half(ar: Arithmetic, x: Array) -> Array:
    """A gate is 1/2 plus a fraction of a small x, so that many x give the same stored gate."""
    bands = np.floor(np.abs(x) * (8 / ar.format.unit)) + 1
    return np.where(np.abs(x) < 2**-6, np.copysign(bands, x), 0)


def _with_sigmoid(ar: Arithmetic, x: Estimate, y: Estimate, gain: Any, steps: Array) -> Estimate:
    """`y` is about `gain` times a sigmoid, which may be subnormal, or 0 if exp(-x) overflows."""
    if x.value.min(initial=0) < np.log(ar.format.smallest_normal):
        steps = steps + np.square(gain * ar.format.smallest_normal * (x.value < 0))
        vanishes = x.value - x.reach() < -np.log(ar.format.largest) + ar.format.flushes * 1.5
        if vanishes.any():
            y = y.loosened(_LOST * np.abs(y.value) * vanishes)
    # From here up a sigmoid is a factor near 1.
    saturated = int(np.count_nonzero(x.value > -np.log(16 * ar.format.unit)))
    return ar.function(
        y, steps, even=20 * saturated < x.value.size, alike=_near_a_half(ar, x.value)
    )


# 1 / (1 + exp(-x)) rounds the exponential and the sum, and x * sigmoid(x) the sigmoid too. These
# are their variances together, in units of one rounding at the least favourable mantissa.
_SIGMOID_STEPS, _SILU_STEPS = 1.1, 1.3


@rule("sigmoid")
def sigmoid(ar: Arithmetic, x: Estimate) -> Estimate:
    y = through(in_float64("sigmoid"), x)
    return _with_sigmoid(ar, x, y, 1.0, _SIGMOID_STEPS * np.square(y.value))


@rule("silu")
def silu(ar: Arithmetic, x: Estimate) -> Estimate:
    y = through(in_float64("silu"), x)
    return _with_sigmoid(ar, x, y, x.value, _SILU_STEPS * np.square(y.value))


def _slope(name: str, x: Estimate, **kwargs: Any) -> Estimate:
    backward = in_float64(f"{name}_backward", **kwargs)
    return through(lambda v: backward(np.ones_like(v), v), x)


@rule("silu_backward")
def silu_backward(ar: Arithmetic, grad: Estimate, x: Estimate) -> Estimate:
    """s (1 + x (1 - s)), where 1 - s loses what the rounding of s took."""
    slope, gate = _slope("silu", x), in_float64("sigmoid")(x.value)
    steps = 2 * np.square(slope.value) + np.square(gate) * (1 + np.square(x.value))
    return ar.mul(grad, _with_sigmoid(ar, x, slope, x.value, steps))


def _gelu_kernel(ar: Arithmetic, x: Array, y: Array) -> Array:
    """The systematic error of y = x (1 + erf) / 2, whose far tail is lost when erf reaches -1."""
    error = _LOST * np.abs(y) * (x <= -6)
    if ar.format == FLOAT:
        # torch's vector kernel has a five-term erf, which was measured to be 6.3e-7 off.
        error = error + 3.2e-7 * np.minimum(np.abs(x), 6) * (x > -6)
    elif ar.format == HALF and ar.lowering.arithmetic == "ipu":
        # The IPU's half erf has three terms, and is good to 2.5e-5.
        error = error + 1.25e-5 * np.abs(x) * (np.abs(x) < 6)
        if ar.lowering.gelu == "ipu_half":
            kernel = np.tanh(0.802734375 * x + 0.03631591796875 * x**3)
            ideal = np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))
            error = error + np.abs(x * (kernel - ideal)) / 2
    return error


def _gelu_steps(x: Array) -> Array:
    """Of 1 + erf, or 1 + tanh: the argument, a function near 1 in size, and the sum."""
    argument = np.square(x) * np.exp(-np.square(x))
    return 0.25 + (x > 0) + 3 * argument


@rule("gelu")
def gelu(ar: Arithmetic, x: Estimate, approximate: str = "none") -> Estimate:
    y, half = through(in_float64("gelu", approximate=approximate), x), x.value / 2
    steps = np.square(half) * _gelu_steps(x.value) * (np.abs(x.value) < 6)
    y = y.loosened(_gelu_kernel(ar, x.value, y.value))
    return ar.function(y, steps, alike=_near_a_half(ar, x.value))


@rule("gelu_backward")
def gelu_backward(ar: Arithmetic, grad: Estimate, x: Estimate, approximate: str = "none") -> Any:
    slope, near = _slope("gelu", x, approximate=approximate), np.abs(x.value) < 6
    steps = np.square(slope.value) + _gelu_steps(x.value) * near / 4
    if approximate == "tanh":  # 1 - tanh^2 cancels, and is multiplied by a cubic
        steps = steps + np.square(0.4 * x.value + 0.054 * x.value**3) * near
    # In the far tail, 1 + erf is 0 or a float32 roundoff.
    lost = (np.abs(slope.value) + FLOAT.unit) * (x.value <= -6)
    slope = slope.loosened(lost if lost.any() else None)
    return ar.mul(grad, ar.function(slope, steps, alike=_near_a_half(ar, x.value)))


def _activation(name: str, ar: Arithmetic, x: Estimate, *args: Any, **kwargs: Any) -> Estimate:
    """One that takes a few steps, and may add 1 to an exponential or take 1 from it."""
    y = through(in_float64(name, *args, **kwargs), x)
    cancels = {"elu": x.value < 0, "celu": x.value < 0, "hardswish": np.square(x.value)}
    return ar.function(y, 3 * np.square(y.value) + cancels.get(name, name == "softplus"))


for _name in ("softplus", "elu", "celu", "mish", "hardswish", "hardsigmoid"):
    RULES[_name] = partial(_activation, _name)


@rule("log_sigmoid_forward")
def log_sigmoid(ar: Arithmetic, x: Estimate) -> tuple[Estimate, None]:
    return _activation("log_sigmoid", ar, x), None


@rule("glu")
def glu(ar: Arithmetic, x: Estimate, dim: int = -1) -> Estimate:
    axis, half = dim % len(x.shape) - len(x.shape), x.shape[dim] // 2
    after = (slice(None),) * (-1 - axis)
    gate = x.moved(lambda part: part[..., half:, *after])
    return ar.mul(x.moved(lambda part: part[..., :half, *after]), sigmoid(ar, gate))


@rule("leaky_relu")
def leaky_relu(ar: Arithmetic, x: Estimate, negative_slope: float = 0.01) -> Estimate:
    below = ar.mul(through(partial(np.minimum, 0), x), negative_slope)
    above = through(partial(np.maximum, 0), x)
    return linear(above.value + below.value, (None, above), (None, below))
