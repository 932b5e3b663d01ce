"""Judges a tensor of the reference against the program's values, once their layout is known."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import torch

from ipuverify._budget import Budget, Limits, Verdict, VerdictStatus, judge, severity
from ipuverify._budget.formats import FORMATS, Format
from ipuverify._device.emulator.capturing.tensors import CapturedTensor
from ipuverify._diagnosis.locate.allowances import blurred
from ipuverify._diagnosis.locate.gathering import Gathered
from ipuverify._diagnosis.locate.layouts import Layout
from ipuverify._diagnosis.locate.program import dtype_of

# A measured gain is taken for a round factor if it is within this share of it.
_ROUND_WITHIN = 0.02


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
        averages: whether it is one number, of which the copies differ and their mean is right.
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
    averages: bool = False
    looks: tuple[str, ...] = ()

    @property
    def tensor(self) -> CapturedTensor:
        return self.layout.tensors[0]

    @property
    def format(self) -> Format:
        return FORMATS[dtype_of(self.tensor) or torch.float64]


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
    if len(copies) > 1 and verdict.elements == 1:
        each_rounded = blurred(evidence.budget, FORMATS[gathered.dtype], limits, len(copies))
        mean = copies.mean(0).to(evidence.copies.dtype)
        pair = replace(pair, averages=judge(mean, each_rounded, limits).ok)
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


def nearest_scale(gain: float, scales: Collection[float]) -> float:
    return min(scales, key=lambda scale: abs(math.log(abs(gain / scale) or 1)))


def round_scale(gain: float) -> float:
    """The nearest factor that a program may mean: a count, its root, or one over either."""
    size = max(gain, 1 / gain)
    is_whole = abs(size / round(size) - 1) < _ROUND_WITHIN
    whole = round(size) if is_whole else math.sqrt(round(size**2))
    power = 2.0 ** round(math.log2(size))
    chosen = power if abs(size / power - 1) < _ROUND_WITHIN else whole
    return chosen if gain > 1 else 1 / chosen
