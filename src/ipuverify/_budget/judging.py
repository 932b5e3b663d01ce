"""Holds a result to its budget: first its form, then each element, then the errors together."""

import math
from typing import Any

import numpy as np
import torch

from ipuverify._budget.budget import Budget
from ipuverify._budget.checks import Errors, Finding, sigmas
from ipuverify._budget.formats import FORMATS, HALF, Array, as_float64
from ipuverify._budget.tolerances import Limits
from ipuverify._budget.verdict import Verdict, VerdictStatus

# An element cannot be judged once its budget is this share of its own size and its row's.
_VAGUE = 0.5


def judge(actual: torch.Tensor, budget: Budget, limits: Limits) -> Verdict:
    for name, got, expected in (
        ("shape", tuple(actual.shape), budget.estimate.shape),
        ("dtype", actual.dtype, budget.dtype),
    ):
        if got != expected:
            text = f"the {name} is {got}, but the reference's is {expected}".replace("torch.", "")
            return Verdict(status=VerdictStatus.FAIL, checks={name: math.inf}, summary=text)
    if not actual.numel():
        text = "inconclusive: there is no element to compare"
        return Verdict(status=VerdictStatus.INCONCLUSIVE, summary=text)
    with np.errstate(all="ignore"):
        return _Judgement(actual, budget, limits).verdict()


class _Judgement:
    def __init__(self, actual: torch.Tensor, budget: Budget, limits: Limits) -> None:
        self.budget, self.limits, self.history = budget, limits, budget.history
        # float64 does not tell all 64-bit integers apart.
        stored = budget.estimate.stored
        wide = actual.dtype in (torch.int64, torch.uint64) and stored is not None
        self.actual = actual.numpy() if wide else as_float64(actual)
        self.expected = stored.numpy() if stored is not None and wide else budget.estimate.value
        self.allowed = limits.element * sigmas(actual.numel()) * budget.spread + budget.systematic
        self.lone = self.history.cast is not None and not self.history.computed
        if self.lone:
            self.expected = np.where(self.allowed > 0, self._cast(), self.expected)
            self.allowed = np.zeros(self.allowed.shape)
        self.error = np.asarray(self.actual - self.expected, np.float64)
        self.size = np.abs(self.error)
        self.strange = np.zeros(self.size.shape, bool)
        if not np.isfinite(self.size.max()):
            same = (self.actual == self.expected) | np.isnan(self.actual) & np.isnan(self.expected)
            self.strange = ~np.isfinite(self.size) & ~same & np.isfinite(self.allowed)
            self.error = np.where(np.isfinite(self.size), self.error, 0)
            self.size = np.abs(self.error)
        self.magnitude = np.where(np.isfinite(self.expected), np.abs(self.expected), 0.0)

    def _cast(self) -> Array:
        """What a lone cast must give. Stochastic rounding may give either neighbour."""
        format, value = self.history.cast, self.budget.estimate.value
        assert format is not None
        others = [0 * value] * format.flushes
        if format.flushes:
            others = [np.where(np.abs(value) < format.smallest_normal, 0, np.nan)]
        if self.budget.lowering.rounding == "stochastic" and format.digits < 24:
            others += [format.nearest(value, np.floor), format.nearest(value, np.ceil)]
        taken = np.any([self.actual == other for other in others], 0)
        return np.where(taken, self.actual, format.nearest(value))

    def verdict(self) -> Verdict:
        shares = np.where(self.size > 0, self.size / self.allowed, 0)
        shares = np.where(self.strange, np.inf, shares)
        worst = tuple(map(int, np.unravel_index(shares.argmax(), shares.shape)))
        outside, exact, vague = int(np.count_nonzero(shares > 1)), not self.allowed.any(), False
        count = f"of {shares.size} elements"
        findings = {}
        if self.strange.any():
            words = f"{np.count_nonzero(self.strange)} {count} differ by a NaN or an infinity"
            findings["finite"] = Finding(math.inf, words)
        elif exact:
            words = f"{outside} {count} differ, where nothing may round differently"
            findings["exact"] = Finding(float(shares[worst]), words)
        else:
            words = f"{outside} {count} are outside their budget"
            findings["element"] = Finding(float(shares[worst]), words)
            vague = self._vague()
        stochastic = self.budget.lowering.rounding == "stochastic"
        if not vague and (stochastic or not self.lone):
            findings |= self._statistics()
        findings |= self._ceiling()
        failed = [finding.words for finding in findings.values() if finding.used > 1]
        status, lines = self._status(failed, vague, max(f.used for f in findings.values()))
        bound = "exact" if exact else "worst-case" if self.history.worst_case else "statistical"
        element = rule = ""
        if status != VerdictStatus.PASS:
            dtype = str(self.budget.dtype).removeprefix("torch.")
            element = self._element(worst, float(shares[worst]))
            rule = f"{bound} bound; {dtype} storage, {self.budget.lowering}"
        return Verdict(
            status=status,
            checks={name: float(finding.used) for name, finding in findings.items()},
            bound=bound,
            elements=shares.size,
            outside=outside,
            unjudged=int(np.count_nonzero(self._unjudged())),
            sharpness=self._sharpness(),
            worst_index=worst,
            headroom=HALF.largest / self.history.half_peak if self.history.half_peak else None,
            reduction=self.history.reduction,
            summary=lines[0],
            _also=tuple(lines[1:]),
            _worst=element,
            _rule=rule,
            **self._figures(exact),
        )

    def _status(
        self, failed: list[str], vague: bool, used: float
    ) -> tuple[VerdictStatus, list[str]]:
        overflow = self.history.overflow or (self.history.may_overflow if failed else None)
        if overflow:
            format, peak = overflow
            reaches = "reaches" if self.history.overflow else "can reach"
            return VerdictStatus.OVERFLOW, [
                f"overflow: a value on the way {reaches} {peak:.6g}, and {format.name} ends at "
                f"{format.largest:.6g}; even a finite result proves nothing"
            ]
        if failed:
            return VerdictStatus.FAIL, failed
        # NaN is how fp8 says that a number is too large.
        if self.budget.dtype.itemsize > 1 and np.isnan(self.expected).all():
            return VerdictStatus.INCONCLUSIVE, ["inconclusive: the reference is NaN everywhere"]
        if vague:
            return VerdictStatus.INCONCLUSIVE, [
                "inconclusive: the budget is about as large as the values"
            ]
        return VerdictStatus.PASS, [
            f"all {self.size.size} elements match, using {used:.0%} of the budget"
        ]

    def _unjudged(self) -> Array:
        typical = np.sqrt(np.square(np.atleast_1d(self.magnitude)).mean(-1, keepdims=True))
        return self.allowed > _VAGUE * np.maximum(self.magnitude, typical)

    def _sharpness(self) -> float | None:
        least = (self.allowed / self.magnitude).min(initial=np.inf, where=self.magnitude > 0)
        return float(least) if np.isfinite(least) else None

    def _vague(self) -> bool:
        """Whether most elements that may err could be wrong unnoticed."""
        vague = self._unjudged()
        telling = (self.allowed > 0) | (self.magnitude > 0)
        return bool(2 * np.count_nonzero(vague) > np.count_nonzero(telling))

    def _statistics(self) -> dict[str, Finding]:
        if self.budget.estimate.samples is None:
            return {}
        errors = Errors(self.actual - self.budget.estimate.value, self.budget, self.limits)
        if not errors.count:
            return {}
        return {"rms": errors.root_mean_square(), **errors.gain(), "offset": errors.offset()}

    def _ceiling(self) -> dict[str, Finding]:
        rtol, atol = self.limits.rtol, self.limits.atol
        if rtol is None and atol is None:
            return {}
        ceiling = (atol or 0) + (rtol or 0) * self.magnitude
        shares = np.where(self.size > 0, self.size / ceiling, 0)
        words = f"{np.count_nonzero(shares > 1)} of {shares.size} elements are over the ceiling"
        return {"ceiling": Finding(shares.max(), f"{words} of rtol={rtol}, atol={atol}")}

    def _element(self, index: tuple[int, ...], share: float) -> str:
        digits = (
            6 if self.budget.dtype.itemsize < 4 else 9 if self.budget.dtype.itemsize < 8 else 19
        )
        text = f"got {self.actual[index]:.{digits}g}, expected {self.expected[index]:.{digits}g}"
        if not 0 < self.allowed[index] < math.inf or self.strange[index]:
            return text
        return f"{text} ({share:.3g} times the allowed {self.allowed[index]:.1e})"

    def _figures(self, exact: bool) -> dict[str, Any]:
        size, magnitude = self.size, self.magnitude
        typical = math.sqrt(np.square(magnitude).mean())
        format = FORMATS.get(self.budget.dtype)
        # Rounded up, so that the pair still passes after it has been printed.
        rtol = 1.00001 * float((size / (magnitude + typical)).max()) if typical else 0.0
        deviation = np.hypot(self.budget.spread, self.budget.systematic / math.sqrt(3))
        known = (deviation > 0) & np.isfinite(deviation)
        squares = np.square(size / deviation).sum(where=known)
        return {
            "max_abs": float(size.max()),
            "max_rel": float((size / magnitude).max(initial=0, where=magnitude > 0)),
            "max_ulp": float((size / format.ulp(magnitude) if format else size).max()),
            "rel_rms": math.sqrt(np.square(size).mean()) / typical if typical else None,
            "rms": None if exact or not known.any() else math.sqrt(squares / known.sum()),
            "rtol": rtol,
            "atol": rtol * typical if typical else float(size.max()),
        }
