"""How each row of a run stands against the baseline."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ipuverify._record.rows import RowKey, RowResult
from ipuverify._record.run import Run
from ipuverify._report.baseline import Baseline
from ipuverify._report.drift import Drift, measure

# Most urgent first. The first three are regressions.
KINDS = (
    *("newly failing", "worse", "vanished"),
    *("fixed", "better", "new", "not comparable", "same"),
)
# A row is also worse when its share of conclusive cases falls to a third, over enough cases.
_COLLAPSE, _ENOUGH_CASES = 3, 20


@dataclass(frozen=True)
class RowChange:
    key: RowKey
    kind: str
    detail: str = ""
    drift: Drift | None = None
    loosened: tuple[str, ...] = ()

    @property
    def regression(self) -> bool:
        return self.kind in KINDS[:3] or bool(self.loosened)

    @property
    def label(self) -> str:
        return "loosened" if self.loosened and self.kind not in KINDS[:3] else self.kind

    @property
    def explanation(self) -> str:
        limits = f"tolerance loosened: {', '.join(self.loosened)}" * bool(self.loosened)
        detail = self.detail if self.label == self.kind else ""
        return "; ".join(filter(None, (detail, limits)))


def compare_rows(run: Run, baseline: Baseline, *, partial: bool = False) -> list[RowChange]:
    """With `partial`, the run is a selection, and rows that it lacks have not vanished."""
    if run.model != baseline.model:
        reason = f"the baseline is of {baseline.model or 'the suites'}"
        return [RowChange(key, "not comparable", reason) for key in sorted(run.rows)]
    known = {key.machine for key in baseline.rows}
    ran, shared = set(run.machines), run.rows.keys() & baseline.rows.keys()
    drifts = measure({key: (baseline.rows[key].samples, run.rows[key].samples) for key in shared})
    changes, hurried = [], run.out_of_time
    for key, row in run.rows.items():
        before = baseline.rows.get(key)
        if key.machine not in known:
            changes.append(RowChange(key, "not comparable", f"no baseline for {key.machine.name}"))
        elif before is None or not before.judged:
            changes.append(_first_seen(key, row))
        elif hurried and not row.judged:
            changes.append(RowChange(key, "not comparable", _unjudged(row)))
        else:
            loosened = tuple(_loosened(before.limits, row.limits)) if row.limits else ()
            changes.append(replace(_compare(key, before, row, drifts.get(key)), loosened=loosened))
    for key in baseline.rows.keys() - run.rows.keys():
        replaced = key.machine not in ran and ran - known
        if partial or replaced or not baseline.rows[key].judged:
            continue
        planned = hurried and any(key.id in test for part in run.parts for test in part.plan)
        if run.finished and not planned:
            changes.append(RowChange(key, "vanished", "in the baseline, and not in this run"))
        else:
            changes.append(RowChange(key, "not comparable", "the run ended before this row"))
    return sorted(changes, key=lambda each: (not each.regression, KINDS.index(each.kind), each.key))


def _first_seen(key: RowKey, row: RowResult) -> RowChange:
    if row.failures:
        return RowChange(key, "newly failing", "a new row, and it fails")
    return RowChange(key, "new") if row.judged else RowChange(key, "not comparable", _unjudged(row))


def _compare(key: RowKey, before: RowResult, row: RowResult, drift: Drift | None) -> RowChange:
    if row.failures and before.failures:
        return RowChange(key, "same", "still failing")
    if row.failures:
        return RowChange(key, "newly failing", "had no failure in the baseline")
    if not row.judged:
        return RowChange(
            key, "not comparable" if row.counts["lost"] else "vanished", _unjudged(row)
        )
    was, now = _conclusive(before), _conclusive(row)
    if was is not None and now is not None and now * _COLLAPSE < was:
        return RowChange(
            key, "worse", f"{now:.0%} of its cases are conclusive, down from {was:.0%}"
        )
    if drift and drift.direction > 0:
        return RowChange(key, "worse", f"{_moved(drift)}, and still passing", drift)
    if before.failures and row.counts["waived"]:
        return RowChange(key, "same", "still failing, and now waived", drift)
    if before.failures or row.counts["fixed"] > before.counts["fixed"]:
        return RowChange(key, "fixed", "failed in the baseline", drift)
    if drift and drift.direction < 0:
        return RowChange(key, "better", _moved(drift), drift)
    if drift is None and any(sample.rms for sample in row.samples):
        return RowChange(key, "not comparable", "too few cases to tell")
    if drift and drift.margin > 1:
        noise = f"it takes a rise of {drift.threshold - 1:.0%} to count"
        return RowChange(key, "same", f"{_moved(drift)}; {noise}", drift)
    return RowChange(key, "same", "", drift)


def _moved(drift: Drift) -> str:
    way, cases = "up" if drift.ratio >= 1 else "down", "the same" if drift.paired else "new"
    return f"error {way} {abs(drift.ratio - 1):.0%} on {cases} cases"


def _unjudged(row: RowResult) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in row.counts.items())
    return f"no case gave a verdict ({counts or 'none ran'})"


def _conclusive(row: RowResult) -> float | None:
    cases = row.judged + row.counts["inconclusive"] + row.counts["overflow"]
    return row.judged / cases if cases >= _ENOUGH_CASES else None


def _loosened(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    """A larger limit is looser, and one that is gone is the loosest."""
    for name, old in before.items():
        new = after.get(name)
        if old is None:
            continue
        if new is None:
            yield f"{name} from {old:g} to no limit"
        elif new > old:
            yield f"{name} from {old:g} to {new:g}"
