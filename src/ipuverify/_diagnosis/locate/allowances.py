"""What a program may round that the reference's own steps do not account for."""

from dataclasses import replace

import numpy as np

from ipuverify._budget import Budget, Limits
from ipuverify._budget.arithmetic import Arithmetic
from ipuverify._budget.estimate import Estimate
from ipuverify._budget.formats import FORMATS, Array, Format
from ipuverify._budget.history import History
from ipuverify._budget.rules import RULES
from ipuverify._device.emulator.capturing.tensors import CapturedTensor, TensorRole
from ipuverify._diagnosis.locate.gathering import Gathered
from ipuverify._diagnosis.locate.layouts import MASKED, Holder, Layout
from ipuverify._diagnosis.locate.program import CapturedProgram, dtype_of

# A table that was worked out in float32 is off by this share of its largest entry: a rotary angle
# at position 2048 has an error of 2^-13.
_TABLE_ERROR = 2.0**-13
# How many subnormal results an op may store on its way: a softmax's gradient sums a row of them.
_INNER_STEPS = 8


def blurred(
    budget: Budget, format: Format, limits: Limits, steps: int, top: float = np.inf
) -> Budget:
    """With `steps` more roundings to `format`, each of a number that is no larger than `top`."""
    sizes = np.minimum(np.abs(budget.estimate.value), top)
    return _with_roundings(budget, format, limits, sizes, steps)


def _with_roundings(
    budget: Budget, format: Format, limits: Limits, sizes: Array, steps: int
) -> Budget:
    history = replace(budget.history, computed=True, unit=max(budget.history.unit, format.unit))
    arithmetic = Arithmetic(format, budget.lowering, limits, history)
    sizes = np.where(np.isfinite(sizes), sizes, 0)
    variance = steps * arithmetic.rounding(sizes) * (sizes > 0)
    return replace(
        budget, estimate=arithmetic.disturbed(budget.estimate, variance), history=history
    )


def with_underflow(budget: Budget, format: Format, limits: Limits) -> Budget:
    """A step that is run again with fewer bits keeps its range, but the program's op does not."""
    if budget.history.cast and not budget.history.computed:
        return budget
    return blurred(budget, format, limits, _INNER_STEPS, top=format.smallest_normal)


def as_stored(budget: Budget, tensor: CapturedTensor, limits: Limits) -> Budget:
    """What a weight or table may differ by, if each side rounded it on its own."""
    formats = FORMATS[budget.dtype], FORMATS[dtype_of(tensor) or budget.dtype]
    value = budget.estimate.value
    estimate = Estimate(value)
    if tensor.origin.role is not TensorRole.VARIABLE and budget.dtype.itemsize > 2:
        peak = np.abs(value).max(initial=0, where=np.isfinite(value) & (value > MASKED))
        estimate = estimate.loosened(np.asarray(_TABLE_ERROR * min(peak, 1)))
    exact = replace(budget, estimate=estimate, history=History())
    return blurred(exact, min(formats, key=lambda each: each.digits), limits, steps=2)


def with_own_gelu(
    budget: Budget, layout: Layout, program: CapturedProgram, limits: Limits
) -> Budget:
    """A reference that spells a GELU out gets the allowance that its rule has for the kernel."""
    x = Gathered(_of_operand(layout, program, 0), program, budget.estimate.shape, masks=False)
    arithmetic = Arithmetic(FORMATS[x.dtype], budget.lowering, limits, History())
    kernel = RULES["gelu"](arithmetic, Estimate(x.wide[0].reshape(x.shape)), "tanh")
    return replace(budget, estimate=budget.estimate.loosened(kernel.bound))


def in_another_order(
    budget: Budget, layout: Layout, program: CapturedProgram, limits: Limits
) -> Budget:
    """A sum of several terms stores partial sums, which need not be the reference's."""
    tensor = layout.tensors[0]
    for number, operand in enumerate(program.operands(tensor)):
        if is_sum(operand.origin.op) and operand.shape == tensor.shape:
            inner = _of_operand(layout, program, number)
            partial = Gathered(inner, program, budget.estimate.shape, masks=False)
            format, sizes = FORMATS[partial.dtype], np.abs(partial.wide[0]).reshape(partial.shape)
            budget = _with_roundings(budget, format, limits, sizes, steps=1)
    return budget


def is_sum(op: str) -> bool:
    return op in ("add", "sub")


def _of_operand(layout: Layout, program: CapturedProgram, number: int) -> Layout:
    """The same layout for an operand of an op that works element by element."""
    pieces = []
    for piece in layout.pieces:
        operand, replicas = program.operands(piece.holder.tensor)[number], piece.holder.replicas
        pieces.append(replace(piece, holder=Holder(operand, operand.row_of[replicas[0]], replicas)))
    return replace(layout, pieces=tuple(pieces))
