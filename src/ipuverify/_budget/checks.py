"""The statistical checks. Each gives the share of its limit that the errors use."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ipuverify._budget.allowance import allowance
from ipuverify._budget.budget import Budget, sigmas
from ipuverify._budget.formats import Array
from ipuverify._budget.tolerances import Limits

# An element says something about bias once it is this many standard deviations from zero.
_CLEAR = 8
# From this many errors on, they show their own spread. It is taken as no less than this share
# of the budgeted variance, and draws beyond this many times that variance show shared errors.
_MANY, _LEAST_SEEN, _SHARED = 4096, 0.1, 2
# In the mean error, no element weighs more than this many usual ones. So many show the usual.
_HEAVIEST, _LOOK = 4, 1021
# `Limits.bias` is a limit for one comparison, and grows where the worst of many rows passes this.
_USUAL_SIGMAS = 6
# Draws that have cancelled to under this share of the deviation say nothing about correlation.
_CANCELLED = 1e-3


class Finding(NamedTuple):
    used: float
    words: str
    # The gain error that would reach the limit.
    sharpness: float = math.inf


class _Totals(NamedTuple):
    """Weighted sums over each of some groups of elements, in units of their deviations."""

    error: Array
    variance: Array  # of `error`, if the elements erred independently
    slack: Array  # what systematic errors may add to it
    effect: Array  # what it would be for a bias of 1
    draws: Array  # [count, groups]: what it is in each draw


@dataclass(frozen=True)
class _Bias:
    used: float = 0.0
    group: int = 0
    size: float = 0.0
    limit: float = math.inf


class _Weighted:
    """The totals of each row and of each column, under one choice of weights."""

    def __init__(self) -> None:
        self._rows: list[_Totals] = []
        self.columns: _Totals | None = None
        self.squares = 0.0

    def add(
        self, weights: Array, error: Array, slack: Array, effect: Array, draws: Array, columns: bool
    ) -> None:
        narrow, weighted = weights.astype(np.float32), weights * error
        pairs = (weights, weights), (np.abs(weights), slack), (weights, effect)
        by_row = (np.einsum("ij,ij->i", *pair) for pair in pairs)
        self._rows.append(_Totals(weighted.sum(1), *by_row, np.einsum("sij,ij->si", draws, narrow)))  # type: ignore[call-arg]
        self.squares += float(np.vdot(weighted, weighted))
        if columns:
            by_column = (np.einsum("ij,ij->j", *pair) for pair in pairs)
            found = weighted.sum(0), *by_column, np.einsum("sij,ij->sj", draws, narrow)
            self.columns = _Totals(*map(np.add, self.columns, found) if self.columns else found)

    @property
    def rows(self) -> _Totals:
        return _Totals(*(np.concatenate(parts, -1) for parts in zip(*self._rows, strict=True)))


class Errors:
    """Gathers errors, a few rows at a time, in units of their standard deviations.

    Only elements with a finite, non-zero standard deviation count.
    """

    def __init__(self, budget: Budget, limits: Limits) -> None:
        self.budget, self.limits, self.shape = budget, limits, budget.estimate.shape
        self.count, self._error_squares, self._value_squares = 0, 0.0, 0.0
        self._overlap: Array = np.zeros(())
        self._gain, self._offset = _Weighted(), _Weighted()
        self._has_rows = len(self.shape) > 1 and 1 < self.shape[-1] < budget.estimate.size
        some = slice(None, None, 1 + budget.estimate.size // _LOOK)
        parts = budget.estimate.value, budget.spread, budget.systematic
        value, spread, bound = (part.flat[some] for part in parts)
        clear = spread[(np.abs(value) > _CLEAR * (spread + bound)) & (spread > 0)]
        self._usual_spread = float(np.median(clear)) if clear.size else 1.0

    def add(self, error: Array, value: Array, spread: Array, bound: Array, draws: Array) -> None:
        """Each is [rows, columns], after the draws' own axis. A NaN error is left out."""
        live = (spread > 0) & np.isfinite(spread + bound + error + value)
        count, inverse = int(np.count_nonzero(live)), 1 / spread
        if count < live.size:
            inverse, error, value, bound = (
                np.where(live, x, 0) for x in (inverse, error, value, bound)
            )
        error, value, bound = error * inverse, value * inverse, bound * inverse
        excess, size = np.maximum(np.abs(error) - bound, 0), np.abs(value)
        self.count += count
        self._error_squares += float(np.vdot(excess, excess))
        self._value_squares += float(np.vdot(value, value))
        draws = _directions(draws, inverse)
        flat = draws.reshape(len(draws), -1)
        self._overlap = self._overlap + flat @ flat.T
        clear = size > _CLEAR * (1 + bound)
        slack = bound + self.limits.roundoff_bias * self.budget.history.unit * size
        self._gain.add(value * clear, error, slack, value, draws, self._has_rows)
        weights = np.minimum(inverse * self._usual_spread, _HEAVIEST) * clear
        self._offset.add(weights, error, slack, inverse, draws, False)

    def findings(self) -> dict[str, Finding]:
        if not self.count:
            return {}
        found = {"rms": self._root_mean_square()}
        found["bias"] = _scaled("the values are", self._whole(self._gain))
        if self._gain.columns is not None:
            row, column = (self._worst(each) for each in (self._gain.rows, self._gain.columns))
            place = tuple(map(int, np.unravel_index(row.group, self.shape[:-1])))
            found["row"] = _scaled(f"row {place if len(place) > 1 else row.group} is", row)
            found["column"] = _scaled(f"column {column.group} is", column)
            # The worst row's limit is not the sharpness of the whole.
            found |= {name: found[name]._replace(sharpness=math.inf) for name in ("row", "column")}
        offset = self._whole(self._offset)
        words = f"the values are offset by {offset.size:.2g} (limit {offset.limit:.2g})"
        return found | {"offset": Finding(offset.used, words)}

    def _root_mean_square(self) -> Finding:
        """Elements that share an error count as fewer, as the overlap between draws shows."""
        rms, draws = math.sqrt(self._error_squares / self.count), len(self._overlap)
        overlap = np.square(self._overlap / self.count)
        shared = float(overlap.sum() - overlap.trace()) / (draws * (draws - 1))
        shared = min(1, max(1 / self.count, shared))
        # Wilson and Hilferty's approximation of a chi-square quantile.
        spread = 2 / 9 * shared
        square = (1 - spread + sigmas(1) * math.sqrt(spread)) ** 3
        if self.budget.history.deep:
            square = max(square, one_direction(shared, draws) or 0)
        limit = self.limits.rms * math.sqrt(square)
        words = f"the error's RMS is {rms:.3g} times the budget's (limit {limit:.3g})"
        signal = math.sqrt(self._value_squares / self.count)
        return Finding(rms / limit, words, limit / signal if signal else math.inf)

    def _whole(self, weighted: _Weighted) -> _Bias:
        rows = weighted.rows
        whole = _Totals(*(part.sum(-1, keepdims=True) for part in rows))
        by_group = (rows, whole, weighted.columns or whole)
        drawn = max(float(_mean_square(each.draws).sum()) for each in by_group)
        budgeted = float(whole.variance[0])
        if self.count >= _MANY and budgeted:
            # The budget allows for the worst lowering, and so many errors show this one's spread.
            # That says nothing of shared errors, which are what lies well beyond the budgeted.
            seen = min(max(weighted.squares / budgeted, _LEAST_SEEN), 1)
            independent = min(max(drawn, budgeted), _SHARED * budgeted)
            drawn = seen * independent + max(0, drawn - _SHARED * budgeted)
            whole = whole._replace(variance=seen * whole.variance)
        return self._worst(whole, np.array([drawn]))

    def _worst(self, totals: _Totals, drawn: Array | None = None) -> _Bias:
        """The group whose bias uses most of its limit. `drawn` is its variance among the draws."""
        drawn = _mean_square(totals.draws) if drawn is None else drawn
        some = totals.variance > 0
        if not some.any():
            return _Bias()
        pooled = max(1.0, (drawn[some] / totals.variance[some]).mean())
        deviations = self.limits.bias * max(1, sigmas(len(drawn)) / _USUAL_SIGMAS)
        if self.budget.history.deep:
            deviations = few_draws(deviations, len(totals.draws)) or deviations
        limit = deviations * np.sqrt(np.maximum(totals.variance * pooled, drawn)) + totals.slack
        used = np.where(some, np.abs(totals.error) / limit, 0)
        i = int(used.argmax())
        effect = totals.effect[i]
        return _Bias(float(used[i]), i, totals.error[i] / effect, limit[i] / effect)


@allowance
def one_direction(shared: float, draws: int) -> float:
    """rms^2 <= 1 + sqrt(shared) t^2, in a deep budget

    A deep error has few independent directions. One of them can hold sqrt(shared) of the variance,
    where `shared` is the mean square overlap of two draws, and can be t deviations out.
    """
    return 1 + math.sqrt(shared) * _student(sigmas(1), 2 * draws) ** 2


@allowance
def few_draws(deviations: float, draws: int) -> float:
    """The limit on a bias is Student's t and not the normal quantile, in a deep budget

    The errors of a row or of the whole go together, and only the few draws say how far.
    """
    return _student(deviations, draws)


def _student(normal: float, freedom: int) -> float:
    """The quantile of Student's t that is as rare as `normal`, in Peizer and Pratt's manner."""
    return math.sqrt(freedom * math.expm1(normal**2 * (freedom - 1.5) / (freedom - 1) ** 2))


def _scaled(where: str, bias: _Bias) -> Finding:
    words = f"{where} scaled by {1 + bias.size:.6g} ({bias.size:+.2g}; limit {bias.limit:.2g})"
    return Finding(bias.used, words, bias.limit)


def _mean_square(draws: Array) -> Array:
    return np.square(draws, dtype=np.float64).mean(0)


def _directions(draws: Array, inverse: Array) -> Array:
    """Each element's draws, scaled to a mean square of 1.

    They say how errors go together. Their own size may be low, by chance or by cancelling.
    """
    # float32 cannot hold the inverse of the smallest standard deviations.
    draws = (draws * inverse).astype(np.float32)
    if not np.isfinite(draws.sum()):
        draws = np.nan_to_num(draws, nan=0, posinf=0, neginf=0)
    size = np.sqrt(np.einsum("sij,sij->ij", draws, draws) / len(draws))
    draws /= np.maximum(size, _CANCELLED)
    return draws
