"""Judges a tensor of the reference against the program's values, once their layout is known."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from ipuverify._budget import Budget, Limits, Verdict, VerdictStatus, judge, severity
from ipuverify._budget.arithmetic import Arithmetic
from ipuverify._budget.estimate import Estimate
from ipuverify._budget.formats import FORMATS, Array, Format, as_float64
from ipuverify._budget.history import History
from ipuverify._budget.rules import RULES
from ipuverify._device.emulator.capturing.tensors import CapturedTensor, TensorRole
from ipuverify._diagnosis.locate.cuts import Shape
from ipuverify._diagnosis.locate.layouts import MASKED, Holder, Layout, Piece
from ipuverify._diagnosis.locate.program import Program, dtype_of
from ipuverify._diagnosis.symptoms import Evidence

# A difference of this share of the values is gross, and a factor this far from 1 is a rescaling.
GROSS = 0.25
# A table that was worked out in float32 is off by this share of its largest entry: a rotary angle
# at position 2048 has an error of 2^-13.
_TABLE_ERROR = 2.0**-13
# How many subnormal results an op may store on its way: a softmax's gradient sums a row of them.
_INNER_STEPS = 8


@dataclass(frozen=True)
class Pair:
    """
    Attributes:
        scale: the program holds the reference's values times this.
        difference: the relative RMS of what differs.
        replicas: those whose values do not pass.
        copy: the number of the best copy, which the reference goes on with.
        astray: the replicas whose copy is far from that one.
        narrower: whether the program has fewer bits here than the reference.
        looks: the error's pattern, in words.
    """

    layout: Layout
    verdict: Verdict
    scale: float = 1.0
    difference: float = 0.0
    replicas: tuple[int, ...] = ()
    copy: int = 0
    astray: frozenset[int] = frozenset()
    narrower: bool = False
    looks: tuple[str, ...] = ()

    @property
    def tensor(self) -> CapturedTensor:
        return self.layout.tensors[0]

    @property
    def format(self) -> Format:
        return FORMATS[dtype_of(self.tensor) or torch.float64]


class Gathered:
    """The program's values in the reference's order, flat, with one row for each copy."""

    def __init__(self, layout: Layout, program: Program, shape: Shape, *, masks: bool) -> None:
        """With `masks`, elements that a mask has hidden on both sides will be left out."""
        self.layout, self.shape, self._masks = layout, shape, masks
        self.dtype = dtype_of(layout.tensors[0]) or torch.float64
        self.copies: list[Array] = []
        self.copy_of: list[int] = []
        filled: list[Array] = []
        for piece in layout.pieces:
            flat = program.array(piece.holder)
            taken = (layout.ours(each, piece)[piece.ours].any() for each in filled)
            copy = next((i for i, busy in enumerate(taken) if not busy), len(filled))
            if copy == len(filled):
                self.copies.append(np.zeros(math.prod(shape), flat.dtype))
                filled.append(np.zeros(math.prod(shape), bool))
            blocks = layout.theirs(flat, piece)[piece.theirs]
            layout.ours(self.copies[copy], piece)[piece.ours] = blocks
            layout.ours(filled[copy], piece)[piece.ours] = True
            self.copy_of.append(copy)
        self.covered = filled[0]
        for values, has in zip(self.copies[1:], filled[1:], strict=True):
            np.copyto(self.copies[0], values, where=has & ~self.covered)
            self.covered |= has
        for values, has in zip(self.copies[1:], filled[1:], strict=True):
            np.copyto(values, self.copies[0], where=~has)

    def equals(self, flat: Array) -> bool:
        """Bit for bit, which is far quicker than comparing float16 numbers."""
        if flat.dtype != self.copies[0].dtype or not self.covered.all():
            return False
        bits = f"u{flat.itemsize}"
        return all(np.array_equal(copy.view(bits), flat.view(bits)) for copy in self.copies)

    @cached_property
    def wide(self) -> Array:
        return as_float64(torch.from_numpy(np.stack(self.copies)))

    def hide_masked(self, expected: Array) -> None:
        if self._masks and len(self.layout.tensors) > 1:
            # A step over a cache has zeros for the tokens that are yet to come.
            unwritten = (self.wide == 0).all(0) & (expected != 0) & (expected > MASKED)
            if (self.covered & ~unwritten).any():
                self.covered = self.covered & ~unwritten
        if self._masks and expected.min() <= MASKED:
            hidden = (expected <= MASKED) & (self.wide <= MASKED).all(0)
            hidden &= ~(np.abs(self.wide[0] - expected) < GROSS * np.abs(self.wide[0]))
            self.covered = self.covered & ~hidden

    def gain(self, expected: Array) -> float:
        known = self.covered & np.isfinite(expected) & np.isfinite(self.wide[0])
        ours, theirs = expected[known], self.wide[0][known]
        return float(np.vdot(ours, theirs) / np.vdot(ours, ours))

    def selected(self, flat: Array) -> Array:
        """The covered elements of the last axis, in rows and columns if they make a block."""
        if self.covered.all():
            return flat.reshape(*flat.shape[:-1], *self.shape)
        rows = self.covered.reshape(-1, *self.shape[-1:] or (1,))
        block = int(rows.any(1).sum()), int(rows.any(0).sum())
        chosen = flat[..., self.covered]
        regular = math.prod(block) == chosen.shape[-1]
        return chosen.reshape(*chosen.shape[:-1], *block) if regular else chosen

    def evidence(self, budget: Budget, limits: Limits, scale: float) -> Evidence:
        estimate = budget.estimate
        estimate.value  # noqa: B018 - numpy from here on
        if not self.covered.all():
            estimate = estimate.reshaped((self.covered.size,)).moved(self.selected)
        copies = torch.from_numpy(np.ascontiguousarray(self.selected(self.wide / scale)))
        dtype = self.dtype if scale == 1 else torch.float64
        return Evidence(copies.to(dtype), replace(budget, estimate=estimate, dtype=dtype), limits)

    def holders(self, wrong: Array) -> set[int]:
        """The replicas that hold an element of `wrong`, which is [copies, covered elements]."""
        flat = np.zeros(self.wide.shape, bool)
        flat[:, self.covered] = wrong.reshape(len(flat), -1)
        return {
            replica
            for piece, copy in zip(self.layout.pieces, self.copy_of, strict=True)
            if self._blocks(flat[copy], piece).any()
            for replica in piece.holder.replicas
        }

    def _blocks(self, flat: Array, piece: Piece) -> Array:
        return self.layout.ours(flat, piece)[piece.ours]


def judged(gathered: Gathered, budget: Budget, limits: Limits, scale: float = 1.0) -> Pair:
    """Every copy is judged, and the verdict is the worst."""
    if scale != 1 and math.frexp(scale)[0] != 0.5:
        # The factor was rounded, and so was the product, at other places between numbers.
        budget = blurred(budget, FORMATS[gathered.dtype], limits, steps=3)
    evidence = gathered.evidence(budget, limits, scale)
    verdicts = [judge(copy, evidence.budget, limits) for copy in evidence.copies]
    verdict = max(verdicts, key=severity)
    known = verdict.rel_rms is not None and "finite" not in verdict.checks
    difference = verdict.rel_rms if known and verdict.rel_rms is not None else float(not verdict.ok)
    pair = Pair(gathered.layout, verdict, scale, difference)
    if verdict.status != VerdictStatus.FAIL:
        return pair
    copies = evidence.copies.double()
    wrong = np.stack([evidence.outside(copy).numpy() for copy in copies]).reshape(len(copies), -1)
    for elements, each in zip(wrong, verdicts, strict=True):
        # Errors that fail together rather than singly are those of all who hold them.
        if each.ok or not elements.any() or each.failed[:1] == ["bias"]:
            elements[:] = not each.ok
    best = min(range(len(copies)), key=lambda copy: severity(verdicts[copy]))
    apart = ~((copies - copies[best]).abs() <= evidence.allowed).numpy().reshape(wrong.shape)
    apart |= wrong & verdicts[best].ok
    apart[best] = False
    replicas, astray = gathered.holders(wrong), frozenset(gathered.holders(apart))
    return replace(pair, replicas=tuple(sorted(replicas)), copy=best, astray=astray)


def blurred(
    budget: Budget, format: Format, limits: Limits, steps: int, top: float = np.inf
) -> Budget:
    """With `steps` more roundings to `format`, each of a number that is no larger than `top`."""
    history = replace(budget.history, computed=True, unit=max(budget.history.unit, format.unit))
    arithmetic = Arithmetic(format, budget.lowering, limits, history)
    value = budget.estimate.value
    size = np.where(np.isfinite(value), np.minimum(np.abs(value), top), 0)
    estimate = arithmetic.disturbed(budget.estimate, steps * arithmetic.rounding(size) * (size > 0))
    return replace(budget, estimate=estimate, history=history)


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


def with_own_gelu(budget: Budget, layout: Layout, program: Program, limits: Limits) -> Budget:
    """A reference that spells a GELU out gets the allowance that its rule has for the kernel."""
    pieces = []
    for piece in layout.pieces:
        operand = program.operands(piece.holder.tensor)[0]
        holder = Holder(operand, operand.row_of[piece.holder.replicas[0]], piece.holder.replicas)
        pieces.append(replace(piece, holder=holder))
    x = Gathered(replace(layout, pieces=tuple(pieces)), program, budget.estimate.shape, masks=False)
    arithmetic = Arithmetic(FORMATS[x.dtype], budget.lowering, limits, History())
    kernel = RULES["gelu"](arithmetic, Estimate(x.wide[0].reshape(x.shape)), "tanh")
    return replace(budget, estimate=budget.estimate.loosened(kernel.bound))


def nearest_scale(gain: float, scales: Collection[float]) -> float:
    return min(scales, key=lambda scale: abs(math.log(abs(gain / scale) or 1)))


def round_scale(gain: float) -> float:
    """The nearest factor that a program may mean: a count, its root, or one over either."""
    size = max(gain, 1 / gain)
    whole = round(size) if abs(size / round(size) - 1) < 0.02 else math.sqrt(round(size**2))
    power = 2.0 ** round(math.log2(size))
    chosen = power if abs(size / power - 1) < 0.02 else whole
    return chosen if gain > 1 else 1 / chosen
