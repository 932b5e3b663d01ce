"""Whether a row's error, relative to its budget, has moved by more than noise.

Both tests estimate a shift in the logarithm of the error, and hold it to Student's t.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ipuverify._record.samples import Sample

Array = NDArray[np.float64]
Key = TypeVar("Key")

# The chance that noise alone makes any row of a run worse.
FALSE_ALARMS = 1e-3
SMALLEST_CHANGE = 1.1

_FEWEST, _MOST = 5, 200
# No case counts as more than this factor from the median, so that a few cannot decide.
_WILDEST = 2.5
# One more rounding adds a little to most cases and a lot to a few. Changes past this logarithm are
# compressed, or those few would pass for noise.
_KNEE = 0.2
# The RMS of n elements is uncertain by about 1 / sqrt(n). From this many up, other noise is larger.
_ELEMENTS = 200
# Shapes this many doublings apart have little in common.
_REACH = 4
# How much shapes and data may matter, as multiples of the variance of noise.
_SHARES = (1, 4, 16, 64)
# Hypothesis's variations of a case mostly keep its seed, and so share its luck. With this much
# likeness for that, shifts between quick runs of seven seeds were as large as the fit expected.
_SAME_SEED = 0.15


class Drift(NamedTuple):
    """The error is `ratio` times the baseline's. Noise could explain a factor of `margin`."""

    ratio: float
    margin: float
    paired: bool

    @property
    def threshold(self) -> float:
        return max(self.margin, SMALLEST_CHANGE)

    @property
    def direction(self) -> int:
        return (self.ratio > self.threshold) - (self.ratio < 1 / self.threshold)


class _Shift(NamedTuple):
    size: float
    error: float
    freedom: int
    paired: bool


def measure(rows: Mapping[Key, tuple[Sequence[Sample], Sequence[Sample]]]) -> dict[Key, Drift]:
    """Takes each row's samples before and after, and leaves out the rows that have too few.

    The rows share FALSE_ALARMS between them. One whose figures repeat exactly takes no share.
    """
    shifts = {key: _shifts(*samples) for key, samples in rows.items()}
    moved = sum(1 for each in shifts.values() for shift in each if shift.size or shift.error)
    drifts = {key: [_drift(shift, moved) for shift in each] for key, each in shifts.items()}
    # A row shows the test that found a change, a rise before a fall, and otherwise the paired one.
    return {
        key: max(each, key=lambda drift: (drift.direction > 0, drift.direction < 0))
        for key, each in drifts.items()
        if each
    }


def _drift(shift: _Shift, rows: int) -> Drift:
    noise = 0.0
    if shift.error:
        from scipy.special import stdtrit

        noise = -stdtrit(shift.freedom, FALSE_ALARMS / rows) * shift.error
    logs = np.clip([shift.size, noise], -6, 6)
    ratio, margin = np.exp(_KNEE * np.sinh(logs) if shift.paired else logs).tolist()
    return Drift(ratio, margin, shift.paired)


def _shifts(before: Sequence[Sample], after: Sequence[Sample]) -> list[_Shift]:
    """On the cases that both runs have, and on the others if they are most of each."""
    old, new = ({sample.case: sample for sample in run} for run in (before, after))
    pairs = [(old[case], sample) for case, sample in new.items() if case in old]
    shifts = [_paired(pairs)] if pairs else []
    if 2 * len(pairs) < min(len(old), len(new)):
        own = ([s for case, s in a.items() if case not in b] for a, b in ((old, new), (new, old)))
        shifts.append(_unpaired(*map(_telling, own)))
    return [shift for shift in shifts if shift]


def _paired(pairs: Sequence[tuple[Sample, Sample]]) -> _Shift | None:
    """The weighted mean of each case's own change, on a scale that `_drift` undoes."""
    changes = np.array([new.log - old.log for old, new in pairs])
    if not changes.any():
        return _Shift(0, 0, len(pairs), paired=True)
    if len(pairs) < _FEWEST:
        return None
    changes, weights = np.arcsinh(changes / _KNEE), 1 / _noise([new for _, new in pairs])
    size, freedom = np.average(changes, weights=weights), len(pairs) - 1
    variance = np.average((changes - size) ** 2, weights=weights) / freedom
    return _Shift(float(size), math.sqrt(variance), freedom, paired=True)


def _unpaired(before: Sequence[Sample], after: Sequence[Sample]) -> _Shift | None:
    """Generalised least squares, in which cases that are alike have errors that are alike.

    So a run is not worse for having drawn harder cases, and Hypothesis's many small variations of
    one case count as little more than one. How much likeness matters is fitted, by REML.
    """
    if min(len(before), len(after)) < _FEWEST:
        return None
    samples = [*before, *after]
    logs = np.concatenate([_tamed(np.array([s.log for s in run])) for run in (before, after)])
    later = np.arange(len(samples)) >= len(before)
    columns = np.column_stack([np.ones(len(samples)), later, logs - logs.mean()])
    likeness, noise, freedom = _likeness(samples), np.diag(_noise(samples)), len(samples) - 2
    fits = []
    for share in _SHARES:
        covariance = share * likeness + noise
        products = columns.T @ np.linalg.solve(covariance, columns)
        inverse = np.linalg.inv(products[:2, :2])
        fitted = inverse @ products[:2, 2]
        scale = max(products[2, 2] - fitted @ products[:2, 2], 1e-12) / freedom
        misfit = np.linalg.slogdet(covariance)[1] - np.linalg.slogdet(inverse)[1]
        error = math.sqrt(scale * inverse[1, 1])
        shift = _Shift(float(fitted[1]), error, freedom, paired=False)
        fits.append((misfit + freedom * math.log(scale), shift))
    return min(fits)[1]


def _likeness(samples: Sequence[Sample]) -> Array:
    """For each two cases: half for each thing alone, and half for all together."""
    names = sorted({name for sample in samples for name in sample.params})
    data = _alike([sample.distribution for sample in samples])
    each = [data, _alike([sample.rounding for sample in samples])]
    each += [_alike([sample.params.get(name) for sample in samples]) for name in names]
    each = [one for one in each if one.min() < 1] or [data]
    seeds = np.array([str(sample.seed) for sample in samples])
    related = _SAME_SEED * (seeds[:, None] == seeds)
    return (np.mean([data, *each], axis=0) + np.prod(each, axis=0)) / 2 + related


def _alike(values: Sequence[Any]) -> Array:
    """Sizes are alike by their ratio, and anything else by being equal."""
    sized = [type(value) in (int, float) and 0 < value < 1e300 for value in values]
    kinds = np.array(["" if size else repr(v) for v, size in zip(values, sized, strict=True)])
    doublings = np.array(
        [math.log2(v) if size else 0 for v, size in zip(values, sized, strict=True)]
    )
    near = np.exp(-abs(doublings[:, None] - doublings) / _REACH)
    return np.where(kinds[:, None] == kinds, near, near / 2)


def _noise(samples: Sequence[Sample]) -> Array:
    return np.array([1 + _ELEMENTS / (s.elements if s.typical else 8) for s in samples])


def _tamed(logs: Array) -> Array:
    middle = np.median(logs)
    return np.clip(logs, middle - math.log(_WILDEST), middle + math.log(_WILDEST))


def _telling(samples: Iterable[Sample]) -> list[Sample]:
    """The typical ones, thinned out because the fit takes the cube of their number.

    Cases that differ only in something without effect have the very same error, and count once.
    """
    kept = [*{(s.rms or s.case, s.elements): s for s in samples if s.typical}.values()]
    count = min(len(kept), _MOST)
    return [kept[index * len(kept) // count] for index in range(count)]
