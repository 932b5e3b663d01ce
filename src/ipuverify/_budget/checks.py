"""The statistical checks. Each gives the share of its limit that the errors use."""

import math
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ipuverify._budget.budget import Budget
from ipuverify._budget.formats import Array
from ipuverify._budget.tolerances import Limits

# The chance of a false alarm that each check is given. Six of them make less than one in 10^7.
FALSE_ALARM = 1.5e-8
# An element says something about bias once it is this many standard deviations from zero.
_CLEAR = 8
_MANY = 4096


class Finding(NamedTuple):
    used: float
    words: str


def sigmas(count: int) -> float:
    """What the largest of `count` normal errors stays under."""
    return -NormalDist().inv_cdf(FALSE_ALARM / 2 / max(count, 1))


class Errors:
    """The errors of the elements that have a finite, non-zero standard deviation, in units of it.

    Everything is [rows, columns], with zeros for the other elements.
    """

    def __init__(self, error: Array, budget: Budget, limits: Limits) -> None:
        self.limits, self.unit = limits, budget.history.unit
        self.shape = error.shape
        flat = (-1, error.shape[-1] if error.ndim > 1 else error.size)
        spread, bound, value = budget.spread, budget.systematic, budget.estimate.value
        live = (spread > 0) & np.isfinite(spread + bound + error + value)
        self.count = int(np.count_nonzero(live))
        self.inverse = np.where(live, 1 / spread, 0).reshape(flat)

        def scaled(x: Array) -> Array:
            return (x if self.count == live.size else np.where(live, x, 0)).reshape(
                flat
            ) * self.inverse

        self.error, self.bound, self.value = scaled(error), scaled(bound), scaled(value)
        samples = budget.estimate.samples
        assert samples is not None
        # float32 cannot hold the smallest standard deviations, nor their samples.
        self.samples = samples.reshape(len(samples), *self.inverse.shape) * self.inverse
        self.samples = self.samples.astype(np.float32)
        if not np.isfinite(self.samples.sum()):
            self.samples = np.nan_to_num(self.samples, nan=0, posinf=0, neginf=0)
        # They say how errors go together. Their own size may be low, by chance or by cancelling.
        size = np.sqrt(np.einsum("sij,sij->ij", self.samples, self.samples) / len(samples))
        self.samples /= np.maximum(size, 1e-3)

    def root_mean_square(self) -> Finding:
        """Elements that share an error count as fewer, as the samples' overlap shows."""
        excess = np.maximum(np.abs(self.error) - self.bound, 0)
        rms = math.sqrt(np.vdot(excess, excess) / self.count)
        flat = self.samples.reshape(len(self.samples), -1)
        overlap = np.square(flat @ flat.T / self.count, dtype=np.float64)
        shared = (overlap.sum() - overlap.trace()) / (len(flat) * (len(flat) - 1))
        # Wilson and Hilferty's approximation of a chi-square quantile.
        spread = 2 / 9 * min(1, max(1 / self.count, shared))
        limit = self.limits.rms * (1 - spread + sigmas(1) * math.sqrt(spread)) ** 1.5
        words = f"the error's RMS is {rms:.3g} times the budget's (limit {limit:.3g})"
        return Finding(rms / limit, words)

    @cached_property
    def _clear(self) -> Array:
        return np.abs(self.value) > _CLEAR * (1 + self.bound)

    def gain(self) -> dict[str, Finding]:
        found = self._bias(self.value * self._clear)
        return {
            name: Finding(
                used, f"{where} scaled by {1 + size:.6g} ({size:+.2g}; limit {limit:.2g})"
            )
            for name, (used, where, size, limit) in found.items()
        }

    def offset(self) -> Finding:
        weights = self.inverse * self._clear
        # A few elements with next to no error must not outweigh all others.
        top = np.median(weights[self._clear][:: 1 + weights.size // 1024]) if weights.any() else 1.0
        used, _, size, limit = self._bias(np.minimum(weights / top, 4), self.inverse)["bias"]
        return Finding(used, f"the values are offset by {size:.2g} (limit {limit:.2g})")

    def _bias(
        self, weights: Array, per: Array | None = None
    ) -> dict[str, tuple[float, str, float, float]]:
        """The weighted error of the whole, of the worst row and of the worst column."""
        slack = self.bound + self.limits.roundoff_bias * self.unit * np.abs(self.value)
        effect = self.value if per is None else per
        parts = np.stack([self.error, weights, np.sign(weights) * slack, effect]) * weights
        narrow = weights.astype(np.float32)
        rows = np.einsum("sij,ij->si", self.samples, narrow).astype(np.float64)
        columns = np.einsum("sij,ij->sj", self.samples, narrow).astype(np.float64)
        by_row, by_column = np.square(rows).mean(0), np.square(columns).mean(0)
        whole = max(np.square(rows.sum(1)).mean(), by_row.sum(), by_column.sum())
        row_sums = parts.sum(2)
        if self.count >= _MANY and (budgeted := row_sums[1].sum()):
            # The budget allows for the worst lowering, and so many errors show this one's spread.
            # That says nothing of shared errors, which are what lies well beyond the budgeted.
            seen = np.clip(np.vdot(parts[0], parts[0]) / budgeted, 0.1, 1)
            whole = seen * np.clip(whole, budgeted, 2 * budgeted) + max(0, whole - 2 * budgeted)
            overall = row_sums.sum(1, keepdims=True) * [[1], [seen], [1], [1]]
        else:
            overall = row_sums.sum(1, keepdims=True)
        groups = {"bias": (overall, np.array([whole]))}
        if per is None and min(weights.shape) > 1:
            groups |= {"row": (row_sums, by_row), "column": (parts.sum(1), by_column)}
        found = {}
        for name, ((error, independent, allowed, scale), sampled) in groups.items():
            some = independent > 0
            if not some.any():
                found[name] = 0.0, "", 0.0, 0.0
                continue
            pooled = max(1.0, (sampled[some] / independent[some]).mean())
            errors = self.limits.bias * max(1, sigmas(len(error)) / 6)
            limit = errors * np.sqrt(np.maximum(independent * pooled, sampled)) + allowed
            used = np.where(some, np.abs(error) / limit, 0)
            i = int(used.argmax())
            where = "the values are" if name == "bias" else f"{name} {self._name(name, i)} is"
            found[name] = float(used[i]), where, error[i] / scale[i], limit[i] / scale[i]
        return found

    def _name(self, kind: str, index: int) -> object:
        if kind == "column" or len(self.shape) == 2:
            return index
        return tuple(map(int, np.unravel_index(index, self.shape[:-1])))
