"""Follows a reference op by op. It sees ordinary tensors, and each has a shadow with its error."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipuverify._budget import composites, movement
from ipuverify._budget.arithmetic import Arithmetic, stepped
from ipuverify._budget.budget import Budget
from ipuverify._budget.estimate import Estimate, History
from ipuverify._budget.formats import DOUBLE, FLOAT, FORMATS, Array, Format
from ipuverify._budget.lowering import Lowering
from ipuverify._budget.observing import Observer, Step
from ipuverify._budget.rules import EXACT, RULES
from ipuverify._budget.rules.reductions import CONTRACTIONS
from ipuverify._budget.rules.selection import cast
from ipuverify._budget.shadows import Shadows
from ipuverify._budget.tolerances import Limits
from ipuverify._budget.torch_private import Interceptor, Op, map_tensors
from ipuverify._errors import UsageError

# These take no more than a shape from their operands, or only relabel memory.
_BLIND = frozenset(
    """empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones
    new_full _unsafe_view unsafe_split is_same_size _assert_tensor_metadata""".split()
)
_FILLS = ("fill", "zero")
_PICKS = ("sort", "topk", "median", "kthvalue", "aminmax", "_unique2", "repeat_interleave")


class _NoRule(UsageError):
    def __init__(self, what: str) -> None:
        super().__init__(f"the reference uses {what}, for which there is no error budget")


def _tensors(*values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(*value)


def _format(dtype: torch.dtype) -> Format:
    if dtype not in FORMATS and (dtype.is_floating_point or dtype.is_complex):
        raise _NoRule(f"the dtype {dtype}")
    return FORMATS.get(dtype, DOUBLE)


def _holds(target: torch.dtype, source: torch.dtype) -> bool:
    """Whether a cast is exact for every value."""
    if not source.is_floating_point or not target.is_floating_point:
        return source in (target, torch.bool)
    wide, narrow = torch.finfo(target), torch.finfo(source)
    return wide.eps <= narrow.eps and wide.max >= narrow.max


class _Tracer(Interceptor):
    def __init__(self, lowering: Lowering, limits: Limits, observer: Observer | None) -> None:
        super().__init__()
        self.lowering, self.limits, self.shadows = lowering, limits, Shadows()
        self._observer = observer
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._met: Any = weakref.WeakKeyDictionary()
        # The ops that are being spelt out, each with the format of its first operand.
        self._spelling: dict[Any, Format] = {}
        self._originals: list[tuple[Tensor, Tensor]] = []

    def restore(self) -> None:
        """Undoes what the reference did in place to its inputs and to a module's state."""
        for tensor, original in reversed(self._originals):
            tensor.data.copy_(original)

    def value(self, tensor: Tensor) -> Array:
        return self.shadows.read(tensor).value

    def is_exact(self, tensor: Tensor) -> bool:
        return self.shadows.history(tensor) is None

    def budget(self, tensor: Tensor) -> Budget:
        history = self.shadows.history(tensor)
        estimate = self.shadows.read(tensor if history else tensor.detach().clone())
        return Budget(estimate, tensor.dtype, replace(history or History()), self.lowering)

    def anchor(self, tensor: Tensor, values: Tensor) -> None:
        if values.shape != tensor.shape:
            raise ValueError(f"values of shape {values.shape} for a tensor of {tensor.shape}")
        # An expanded view holds each element once.
        once = tuple(slice(None) if step else slice(1) for step in tensor.stride())
        tensor, values = tensor.data[once], values.detach()[once]
        self._keep_original(tensor)
        self.shadows.anchor(tensor, values)

    def may_round(self, tensor: Tensor, dtype: torch.dtype) -> None:
        if tensor.is_floating_point() and not _holds(dtype, tensor.dtype):
            history = replace(self.shadows.history(tensor) or History())
            with np.errstate(all="ignore"):
                rounded = self._arithmetic(dtype, history).round(self.shadows.read(tensor))
            if not rounded.exact:
                self.shadows.write(tensor, rounded, history)

    def _keep_original(self, tensor: Tensor) -> None:
        if tensor.untyped_storage() not in self._made:
            self._originals.append((tensor, tensor.clone()))

    def _is_new(self, tensor: Tensor) -> bool:
        """Whether it comes from outside the trace, and is seen for the first time."""
        if tensor.untyped_storage() in self._made:
            return False
        seen = self._met.setdefault(tensor.untyped_storage(), set())
        window = tensor.storage_offset(), tensor.shape, tensor.stride()
        new = window not in seen
        seen.add(window)
        return new

    def intercept(self, op: Op, args: Any, kwargs: Any) -> Any:
        if op.is_composite and op.name not in RULES:
            # Autograd splits these up before they get here, unless it is switched off.
            with self:
                return op.split(*args, **kwargs)
        if self._observer is None or self._spelling:
            return self._follow(op, args, kwargs)
        inputs = tuple(_tensors(*args, *kwargs.values()))
        for tensor in filter(self._is_new, inputs):
            self._observer.meet(tensor, self)
        out = self._follow(op, args, kwargs)
        outputs = tuple(_tensors(out))
        for tensor in outputs:
            self._is_new(tensor)
        self._observer.after(Step(op.name, inputs, outputs, op.is_view), self)
        return out

    def _follow(self, op: Op, args: Any, kwargs: Any) -> Any:
        func = op.call
        if op.is_view or op.name in ("_unsafe_view", "unsafe_split"):
            if func is torch.ops.aten.view.dtype and args[0].dtype != args[1]:
                return func(self._settled(args[0], "a view of rounded values as bits"), args[1])
            return func(*args, **kwargs)
        target = args[0] if op.in_place else kwargs.get("out")
        if isinstance(target, Tensor):
            self._keep_original(target)
        try:
            with np.errstate(all="ignore"):
                blind = op.name in _BLIND
                out = func(*args, **kwargs) if blind else self._run(op, args, kwargs, target)
        except NotImplementedError:
            raise _NoRule(str(func)) from None
        if target is None:
            self._made.update(each.untyped_storage() for each in _tensors(out))
        return out

    def _settled(self, tensor: Tensor, use: str) -> Tensor:
        """An exact tensor with the same contents, which must be known to the last bit."""
        history = self.shadows.history(tensor)
        if history is None:
            return tensor
        if history.computed and self.shadows.read(tensor).reach().any():
            raise _NoRule(use)
        return tensor.clone()

    def _run(self, op: Op, args: Any, kwargs: Any, target: Tensor | None) -> Any:
        func, name, names = op.call, op.name, op.positional
        operands = list(_tensors(*args, *(v for k, v in kwargs.items() if k != "out")))
        for tensor in operands:
            if tensor.device.type != "cpu":
                raise UsageError(
                    f"the reference has a tensor on {tensor.device}; move it to the CPU"
                )
        history, noisy = History(), False
        for earlier in filter(
            None, map(self.shadows.history, operands[name in ("copy", *_FILLS) :])
        ):
            history.absorb(earlier)
            noisy = True
        if name in ("_to_copy", "copy"):
            return self._cast(op, args, kwargs, history)
        if name == "_local_scalar_dense":
            return func(self._settled(args[0], "a rounded result as a Python number"))
        if op.is_random and "attention" not in name:
            raise _NoRule(f"random numbers ({func}); is a module in training mode?")
        arguments = dict(zip(names, args, strict=False)) | kwargs
        moves = name in movement.MOVES and movement.only_copies(op, arguments)
        if not noisy:
            integers = not any(t.is_floating_point() or t.is_complex() for t in operands)
            if not operands or moves or name in EXACT or name in (*_FILLS, *_PICKS):
                return self._exactly(func(*args, **kwargs), target, history)
            if (integers or name not in RULES) and target is None:
                # On copies, since batch norm writes to its operands and does not say so.
                out = func(*map_tensors(Tensor.clone, args), **kwargs)
                if not any(t.is_floating_point() or t.is_complex() for t in _tensors(out)):
                    return out
            elif integers:
                return self._exactly(func(*args, **kwargs), target, history)
        if moves:
            for selector in _tensors(*movement.selectors(arguments)):
                self._settled(selector, "an index that rounding can change")
            finish = movement.move(op, arguments, self.shadows.read)
            out = func(*args, **kwargs)
            self.shadows.write(out, finish(out), history)
            return out
        if name in RULES:
            return self._by_rule(op, args, kwargs, target, history)
        return self._decomposed(op, args, kwargs, target)

    def _exactly(self, out: Any, target: Tensor | None, history: History) -> Any:
        if target is not None and self.shadows.history(target):
            self.shadows.write(target, Estimate(target.clone()), history)
        return out

    def _arithmetic(self, dtype: torch.dtype, history: History) -> Arithmetic:
        format = _format(dtype)
        # torch's spellings work in float32, but a kernel may store each of their steps.
        for stored in self._spelling.values():
            format = stored.unbounded if stored.digits < format.digits else format
        return Arithmetic(format, self.lowering, self.limits, history)

    def _operand(self, x: Any, dtype: torch.dtype, rounds: bool) -> Any:
        if not isinstance(x, Tensor):
            return x
        estimate = self.shadows.read(x)
        if not estimate.exact or not rounds:
            return estimate
        if x.ndim == 0 and x.dtype.itemsize > dtype.itemsize:
            return x.item()
        if x.dtype == torch.float32 and self.lowering.arithmetic == "ipu" and x.numel() <= 2**22:
            size = np.abs(estimate.value)
            flushed = FLOAT.smallest_normal * (size > 0) * (size < FLOAT.smallest_normal)
            return estimate.loosened(flushed) if flushed.any() else estimate
        return estimate

    def _by_rule(self, op: Op, args: Any, kwargs: Any, target: Any, history: History) -> Any:
        func, name, first = op.call, op.name, next(_tensors(*args))
        if name in CONTRACTIONS:
            # torch's 16-bit matmuls are slow on a CPU. With no rows they still check arguments.
            out, dtype = target, first.dtype
            _require_one_dtype(func, args)
        else:
            # An in-place op is run on a copy, since its operands are read afterwards.
            given = [args[0].clone(), *args[1:]] if target is args[0] else args
            out = func(
                *given, **kwargs | ({"out": kwargs["out"].clone()} if "out" in kwargs else {})
            )
            dtype = next(_tensors(out), first).dtype
            if not dtype.is_floating_point or name == "native_layer_norm_backward":
                dtype = first.dtype
        rounds = name not in EXACT
        result = RULES[name](
            self._arithmetic(dtype, history),
            *(self._operand(x, dtype, rounds) for x in args),
            **{k: self._operand(x, dtype, rounds) for k, x in kwargs.items() if k != "out"},
        )
        history.computed = True
        if name in CONTRACTIONS:
            out = torch.from_numpy(np.asarray(result.value, order="C")).to(dtype, copy=True)
        if target is not None:
            out = (target if target.shape == out.shape else target.resize_(out.shape)).copy_(out)
        pairs = zip(out, result, strict=True) if isinstance(out, tuple) else [(out, result)]
        for tensor, estimate in pairs:
            if tensor is not None and estimate is not None:
                self.shadows.write(tensor, estimate, history)
        return out

    def _cast(self, op: Op, args: Any, kwargs: Any, history: History) -> Tensor:
        func, copies = op.call, op.name == "copy"
        source, x = args[copies], None
        dtype = args[0].dtype if copies else kwargs.get("dtype") or source.dtype
        x = self.shadows.read(source)
        if x.exact and (_holds(dtype, source.dtype) or not dtype.is_floating_point):
            return self._exactly(func(*args, **kwargs), args[0] if copies else None, history)
        if not _holds(dtype, source.dtype):
            if dtype.is_floating_point:
                x = cast(self._arithmetic(dtype, history), x)
            else:
                x = stepped(np.trunc if dtype != torch.bool else lambda v: v != 0, x)
                history.computed = True
        out = func(*args, **kwargs)
        self.shadows.write(out, x, history)
        return out

    def _decomposed(self, op: Op, args: Any, kwargs: Any, target: Tensor | None) -> Any:
        func, spelling = op.call, composites.spelling(op)
        # Some of torch's spellings lead back to the op itself.
        if spelling is None or func in self._spelling:
            raise NotImplementedError
        self._spelling[func] = _format(next(_tensors(*args)).dtype)
        try:
            with self:
                out = spelling(*args, **kwargs)
                if out is NotImplemented:
                    raise NotImplementedError
                return out if target is None else target.copy_(out)
        except _NoRule:
            raise NotImplementedError from None
        finally:
            del self._spelling[func]


def _require_one_dtype(func: Any, args: Sequence[Any]) -> None:
    *_, a, b = tensors = list(_tensors(*args))
    inner = b.shape[-2] if b.ndim > 1 else b.shape[0]
    if len({t.dtype for t in tensors}) > 1 or a.shape[-1] != inner or a.shape[:-2] != b.shape[:-2]:
        func(*args)  # raises torch's own error


def _half_peak(inputs: Sequence[Any]) -> float:
    """The largest finite float16 input. Large weights are far from the limit, and left out."""
    halves = (x for x in _tensors(*inputs) if x.dtype == torch.float16 and 0 < x.numel() <= 2**24)
    sizes = (np.abs(x.detach().float().numpy()) for x in halves)
    return max((float(size.max(initial=0, where=size < np.inf)) for size in sizes), default=0.0)


def trace(
    reference: Callable[..., Any],
    inputs: Sequence[Any],
    lowering: Lowering,
    limits: Limits | None = None,
    observer: Observer | None = None,
) -> Any:
    """Returns a Budget for the reference's result, or a tuple or dict of them."""
    tracer, given = _Tracer(lowering, limits or Limits(), observer), _half_peak(inputs)

    def budgets(out: Any) -> Any:
        if isinstance(out, Mapping):
            return {name: budgets(each) for name, each in out.items() if each is not None}
        if isinstance(out, list | tuple):
            return tuple(None if each is None else budgets(each) for each in out)
        if not isinstance(out, Tensor):
            raise UsageError(f"the reference returned {type(out).__name__}, not a torch tensor")
        budget = tracer.budget(out)
        if not tracer.is_exact(out):
            budget.history.half_peak = max(budget.history.half_peak, given)
        return budget

    try:
        with tracer:
            out = reference(*inputs)
        return budgets(out)
    finally:
        tracer.restore()
