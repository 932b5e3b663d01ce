"""`compare` and `assert_matches`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import torch

from ipuverify._budget.budget import Budget
from ipuverify._budget.judging import judge
from ipuverify._budget.lowering import Lowering
from ipuverify._budget.tolerances import Limits, Tolerances
from ipuverify._budget.tracing import trace
from ipuverify._budget.verdict import Verdict, severity
from ipuverify._errors import Mismatch, UsageError


def compare(
    actual: Any,
    reference: Callable[..., Any],
    *inputs: Any,
    partials: str = "float32",
    shards: int | tuple[int, ...] = 1,
    rounding: str = "nearest",
    arithmetic: str = "ieee",
    variance: str = "stable",
    gelu: str = "exact",
    op: str = "",
    target: str = "",
    tolerances: str | PathLike[str] | None = None,
) -> Verdict:
    """Says whether rounding explains how `actual` differs from `reference(*inputs)`.

    The reference's own dtypes and casts say where a correct implementation may round. NaN and
    infinity must be where the reference has them; the sign of a zero is ignored.

    Args:
        actual: a torch tensor or numpy array, or a tuple or dict of them if the reference returns
            one. Then the verdict is that of the worst.
        reference: a plain torch function or module.
        inputs: tensors, arrays or other values. Neither they nor `actual` are modified.
        partials: "float16" if float16 matmuls round their running sum every 16 products.
        shards: over how many replicas a contraction or sum may be split, and then added in the
            storage dtype in any order. A tuple allows each of several counts.
        rounding: "nearest" or "stochastic".
        arithmetic: "ieee", or "ipu", where overflow clamps and float32 has no subnormals.
        variance: "one_pass" if norms compute E[x^2] - E[x]^2, as popxl's do by default.
        gelu: "ipu_half" for the IPU's float16 tanh GELU, which has constants of its own.
        op, target: select rows of the tolerance table.
        tolerances: a TOML file whose rows are laid over the packaged table.

    Raises:
        UsageError: for a bad argument, or an op that has no rule.
    """
    lowering = Lowering(partials, shards, rounding, arithmetic, variance, gelu)
    if not callable(reference):
        kind = type(reference).__name__
        raise UsageError(f"reference is a {kind}; pass the function or module, then its inputs")
    if not isinstance(op, str) or not isinstance(target, str):
        raise UsageError(f"op and target must be names, not {op!r} and {target!r}")
    if not isinstance(tolerances, str | PathLike | None):
        raise UsageError(f"tolerances is {tolerances!r}; use the path of a TOML file")
    actual, table = _converted(actual), Tolerances.load(tolerances)
    parts = _named(actual)
    for name, part in parts.items():
        if not isinstance(part, torch.Tensor):
            raise UsageError(f"actual{name} is a {type(part).__name__}, not a tensor or an array")
    if not parts:
        raise UsageError("actual holds no tensor")
    dtype = next((str(part.dtype).removeprefix("torch.") for part in parts.values()), "")
    limits = table.limits(op=op, dtype=dtype, partials=lowering.partials, target=target)
    budgets = _named(trace(reference, _converted(inputs), lowering, limits))
    if parts.keys() != budgets.keys():
        has, needs = (
            ", ".join(each) or ("one tensor" if each else "nothing") for each in (parts, budgets)
        )
        raise UsageError(f"actual has {has}, but the reference returns {needs}")
    return _worst(parts, budgets, limits)


def assert_matches(
    actual: Any, reference: Callable[..., Any], *inputs: Any, **options: Any
) -> None:
    """Takes the arguments of `compare`, and raises AssertionError unless its verdict is `ok`."""
    __tracebackhide__ = True
    verdict = compare(actual, reference, *inputs, **options)
    if not verdict.ok:
        raise Mismatch(str(verdict))


def _worst(parts: Mapping[str, Any], budgets: Mapping[str, Budget], limits: Limits) -> Verdict:
    verdicts = {name: judge(part, budgets[name], limits) for name, part in parts.items()}
    name = max(verdicts, key=lambda n: severity(verdicts[n]))
    worst = verdicts[name]
    return replace(worst, summary=f"in actual{name}, {worst.summary}") if name else worst


def _named(value: Any, name: str = "") -> dict[str, Any]:
    """The leaves of nested tuples and dicts, by how they are indexed. None is left out."""
    if not isinstance(value, Mapping | tuple | list):
        return {name: value}
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    present = ((f"{name}[{key!r}]", each) for key, each in items if each is not None)
    return {k: v for inner, each in present for k, v in _named(each, inner).items()}


def _converted(value: Any) -> Any:
    """With CPU tensors for arrays and tensors, cut off from the caller's autograd graph."""
    if type(value) in (tuple, list):
        return type(value)(map(_converted, value))
    if type(value) is dict:
        return {key: _converted(each) for key, each in value.items()}
    if isinstance(value, torch.Tensor):
        if value.is_complex() or value.is_meta or value.layout != torch.strided:
            raise UsageError("complex, sparse and meta tensors cannot be compared")
        return value.data.cpu().requires_grad_(value.requires_grad)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value)
    if not array.flags.writeable or not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.dtype.kind == "c":
        raise UsageError("complex arrays cannot be compared")
    if array.dtype.name == "bfloat16" or array.dtype.name.startswith("float8"):
        # ml_dtypes' formats have the same names and codes as torch's.
        dtype = getattr(torch, array.dtype.name, None)
        if dtype is not None:
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    try:
        return torch.from_numpy(array)
    except TypeError:
        raise UsageError(f"an array of {array.dtype} has no torch dtype") from None
