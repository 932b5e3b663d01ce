"""The answer to "rounding or bug?", with the figures behind it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_SEVERITY = ("pass", "inconclusive", "overflow", "fail")
_FIGURES = "used rms rel_rms max_abs max_rel max_ulp rtol atol outside headroom reduction bound"


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What `compare` found. `str(verdict)` explains it, and it is true when `ok`.

    Attributes:
        status: "pass"; "fail"; "overflow" if a value does not fit its format; "inconclusive" if
            the budget is about as large as the values. Only a pass is `ok`.
        checks: for each check that ran, the share of its limit that was used. Above 1 it fails.
        bound: "exact", "statistical", or "worst-case" where operands repeat.
        elements: how many were compared.
        outside: how many are outside their own budget.
        worst_index: of the element that used most of its budget.
        rms: the root mean square of error / budgeted standard deviation.
        rel_rms: the error's root mean square over the expected values'.
        max_abs, max_rel, max_ulp: the largest absolute, relative and ULP error.
        rtol, atol: the smallest pair that passes, with atol being rtol times the values' RMS.
        headroom: 65504 over the largest value stored in float16 on the way.
        reduction: the length of the longest sum on the way.
    """

    status: str
    checks: Mapping[str, float] = field(default_factory=dict)
    bound: str = "exact"
    elements: int = 0
    outside: int = 0
    worst_index: tuple[int, ...] | None = None
    rms: float | None = None
    rel_rms: float | None = None
    max_abs: float | None = None
    max_rel: float | None = None
    max_ulp: float | None = None
    rtol: float | None = None
    atol: float | None = None
    headroom: float | None = None
    reduction: int = 0
    _text: str = field(default="", repr=False)

    @property
    def ok(self) -> bool:
        return self.status == "pass"

    @property
    def used(self) -> float:
        """The largest share of a limit that any check used."""
        return max(self.checks.values(), default=0.0)

    @property
    def failed(self) -> list[str]:
        """The checks that are over their limits, the furthest first."""
        over = (name for name, used in self.checks.items() if used > 1)
        return sorted(over, key=lambda name: -self.checks[name])

    def figures(self) -> dict[str, Any]:
        """As plain data for JSON, with None for what is not finite."""
        figures = {name: _plain(getattr(self, name)) for name in _FIGURES.split()}
        checks = {name: _plain(used) for name, used in self.checks.items()}
        return figures | {"elements": self.elements, "checks": checks, "failed": self.failed}

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self._text


def severity(verdict: Verdict) -> tuple[int, float]:
    """Sorts verdicts from best to worst."""
    return _SEVERITY.index(verdict.status), verdict.used


def _plain(figure: Any) -> Any:
    if not isinstance(figure, float):
        return figure
    return float(f"{figure:.6g}") if math.isfinite(figure) else None
