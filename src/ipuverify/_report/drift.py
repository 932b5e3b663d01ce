"""Whether a row's error, relative to its budget, has moved by more than noise.

Only the cases that both runs have are compared, each with itself, since another shape or other
data changes the error by more than most regressions do. Their mean change is held to Student's t.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ipuverify._record.samples import Sample

Key = TypeVar("Key")

# The chance that noise alone makes any row of a run worse.
FALSE_ALARMS = 1e-3
# Another BLAS or CPU moves float32 errors by up to a tenth.
SMALLEST_CHANGE = 1.1
# With fewer pairs than this, their spread says too little about the noise.
FEWEST_PAIRS = 5
# One more rounding adds a little to most cases and a lot to a few. Changes past this logarithm are
# compressed, or those few would pass for noise.
_KNEE = 0.2
# Undoing that compression must not overflow. This allows a factor of about 1e17.
_LARGEST_SHIFT = 6
# The RMS of n elements is uncertain by about 1 / sqrt(n). From this many up, other noise is larger.
_ELEMENTS = 200
# A case whose errors repeat weighs as much as one with this many elements.
_ELEMENTS_OF_ATYPICAL = 8


class Drift(NamedTuple):
    """The error is `ratio` times the baseline's. Noise could explain a factor of `margin`."""

    ratio: float
    margin: float

    @property
    def threshold(self) -> float:
        return max(self.margin, SMALLEST_CHANGE)

    @property
    def direction(self) -> int:
        return (self.ratio > self.threshold) - (self.ratio < 1 / self.threshold)


class _Shift(NamedTuple):
    """A mean change on the compressed scale, its standard error, and its degrees of freedom."""

    size: float
    error: float
    freedom: int


def measure(rows: Mapping[Key, tuple[Sequence[Sample], Sequence[Sample]]]) -> dict[Key, Drift]:
    """Takes each row's samples before and after, and leaves out the rows that share too few.

    The rows share FALSE_ALARMS between them. One whose figures repeat exactly takes no share.
    """
    shifts = {key: _shifts(*samples) for key, samples in rows.items()}
    moved = sum(1 for each in shifts.values() for shift in each if shift.size or shift.error)
    drifts = {key: [_drift(shift, moved) for shift in each] for key, each in shifts.items() if each}
    # A row shows a rise wherever there is one, and otherwise how it moved as a whole.
    return {key: max(each, key=lambda drift: drift.direction > 0) for key, each in drifts.items()}


def _shifts(before: Sequence[Sample], after: Sequence[Sample]) -> list[_Shift]:
    """Of the whole row, and then of each shape that has enough inputs, as a pinned one has."""
    old = {sample.case: sample for sample in before}
    shared = list({sample.case: sample for sample in after if sample.case in old}.values())
    shapes: dict[str, list[Sample]] = defaultdict(list)
    for sample in shared:
        shapes[sample.shape].append(sample)
    groups = [
        shared,
        *(each for each in shapes.values() if FEWEST_PAIRS <= len(each) < len(shared)),
    ]
    return [shift for group in groups if (shift := _shift(old, group))]


def _shift(old: Mapping[str, Sample], shared: Sequence[Sample]) -> _Shift | None:
    changes = np.array([sample.log - old[sample.case].log for sample in shared])
    if shared and not changes.any():
        return _Shift(0, 0, len(shared))
    if len(shared) < FEWEST_PAIRS:
        return None
    changes, weights = np.arcsinh(changes / _KNEE), list(map(_weight, shared))
    size, freedom = np.average(changes, weights=weights), len(shared) - 1
    variance = np.average((changes - size) ** 2, weights=weights) / freedom
    return _Shift(float(size), math.sqrt(variance), freedom)


def _weight(sample: Sample) -> float:
    return 1 / (1 + _ELEMENTS / (sample.elements if sample.typical else _ELEMENTS_OF_ATYPICAL))


def _drift(shift: _Shift, rows: int) -> Drift:
    noise = 0.0
    if shift.error:
        from scipy.special import stdtrit

        noise = -stdtrit(shift.freedom, FALSE_ALARMS / rows) * shift.error
    compressed = np.clip([shift.size, noise], -_LARGEST_SHIFT, _LARGEST_SHIFT)
    return Drift(*np.exp(_KNEE * np.sinh(compressed)).tolist())
