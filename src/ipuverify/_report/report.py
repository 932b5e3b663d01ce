"""A run, judged: what the page, the summary and the JUnit file all tell."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from ipuverify._errors import ExitStatus
from ipuverify._record.history import Totals, add_up, differences, find_nights, totals_of
from ipuverify._record.reader import Entry
from ipuverify._record.rows import Machine
from ipuverify._record.run import Run
from ipuverify._report.baseline import Baseline, baseline_path, baselines_folder
from ipuverify._report.changes import KINDS, RowChange, compare_rows
from ipuverify._words import count, tallied


class Headline(NamedTuple):
    status: int
    title: str
    text: str

    @property
    def sentence(self) -> str:
        return f"{self.text[0].upper()}{self.text[1:]}."


@dataclass
class Report:
    """`nights` ends with this run, if there is history. With `partial`, no row has vanished."""

    run: Run
    baseline: Baseline | None = None
    baselines: Path = field(default_factory=baselines_folder)
    partial: bool = False
    nights: list[Totals] = field(default_factory=list)

    @classmethod
    def read(
        cls,
        paths: Sequence[Path],
        *,
        baseline: Path | None = None,
        baselines: Path | None = None,
        partial: bool = False,
    ) -> Self:
        """Judges the latest run among `paths`. Earlier ones of its kind are its history."""
        *earlier, latest = find_nights(paths)
        run, folder = Run.read(latest.records), baselines_folder(baselines)
        nights = [totals_of(night) for night in earlier if night.start.get("model") == run.model]
        nights += [add_up(latest.time, [run.totals()])] * bool(nights)
        against = Baseline.read(baseline) if baseline else Baseline.accepted(folder, run)
        return cls(run, against, folder, partial, nights)

    @cached_property
    def changes(self) -> list[RowChange]:
        return compare_rows(self.run, self.baseline, partial=self.partial) if self.baseline else []

    @cached_property
    def regressions(self) -> list[RowChange]:
        return [change for change in self.changes if change.regression]

    @cached_property
    def failures(self) -> list[Entry]:
        return self.run.failures()

    @property
    def kinds(self) -> dict[str, int]:
        """How many rows stand each way."""
        counts = Counter(change.label for change in self.changes)
        return {kind: counts[kind] for kind in (*KINDS[:3], "loosened", *KINDS[3:]) if counts[kind]}

    @property
    def unfinished(self) -> list[str]:
        """A sentence for each part that did not reach its last test."""
        ended = {entry["test"].rpartition("::")[2] for entry in self.run.tests}
        lines = []
        for part in self.run.parts:
            if not part.finished:
                how = "was stopped" if part.end else "has no end: it was killed, or is running"
                left = [name for name in part.plan if name.rpartition("::")[2] not in ended]
                rest = f"; {len(left)} of {count(len(part.plan), 'test')} did not finish"
                first = f"{rest}, starting with {left[0]}" if left else ""
                lines.append(f"the run in {part.folder} {how}{first}")
        return lines

    def describe(self, machine: Machine) -> str:
        """What really ran."""
        engine = self.run.engines.get(machine, {}).get("engine", "unknown")
        if machine.emulated:
            return f"{engine}; emulated, no IPU was used"
        if machine.hardware and not baseline_path(self.baselines, machine, None).exists():
            return f"{engine}; uncalibrated: no baseline is accepted for this target and chip"
        return engine

    @property
    def environment_changes(self) -> list[tuple[str, str, str]] | None:
        """Name, before and now, since the baseline or else the night before. None with neither."""
        if not self.baseline and not self.nights:
            return None
        before = self.baseline.environment if self.baseline else self.nights[-2].environment
        return differences(before, self.run.environment())

    @cached_property
    def headline(self) -> Headline:
        run, lost = self.run, self.run.counts["lost"]
        failing = [change for change in self.regressions if change.label == "newly failing"]
        others = len(self.regressions) - len(failing)
        problems = [
            count(len(self.failures), "failure") * bool(self.failures),
            f"{count(len(failing), 'row')} newly failing" * bool(failing),
            count(others, "other regression" if failing else "regression") * bool(others),
            "the run did not finish" * (not run.finished),
            f"{count(lost, 'case')} lost to a device or its worker" * bool(lost),
        ]
        text = ", ".join(filter(None, problems))
        if self.failures:
            return Headline(ExitStatus.MISMATCH, "Failed", text)
        if not run.finished:
            return Headline(
                ExitStatus.MISMATCH, "Unfinished", f"{text}, which counts as a regression"
            )
        if self.regressions:
            return Headline(
                ExitStatus.MISMATCH,
                "Regression",
                f"no case failed, but there {'is' if others == 1 else 'are'} {text}",
            )
        if lost:
            return Headline(ExitStatus.DEVICE, "Incomplete", text)
        if not any(row.judged for row in run.rows.values()):
            return Headline(
                ExitStatus.NOTHING_COMPARED, "Nothing verified", "no case gave a verdict"
            )
        for part in run.parts:
            if part.end and (status := part.end["status"]):
                text = f"the run in {part.folder} ended with status {status}"
                return Headline(
                    status if 0 < status <= 5 else ExitStatus.MISMATCH, "Not verified", text
                )
        if self.baseline is None:
            return Headline(
                ExitStatus.VERIFIED, "Passed", "no failure; there is no baseline to compare with"
            )
        known = {key.machine for key in self.baseline.rows}
        if self.baseline.model != run.model or known.isdisjoint(run.machines):
            text = "no failure, but the baseline is of another target, chip or model"
            return Headline(ExitStatus.NOTHING_COMPARED, "Not comparable", text)
        text = "no failure, and no regression against the baseline"
        if unknown := self.kinds.get("not comparable"):
            text += f"; {unknown} of {count(len(self.changes), 'row')} could not be compared"
        return Headline(ExitStatus.VERIFIED, "Passed", text)

    def lines(self, most: int = 20) -> list[str]:
        """The comparison with the baseline, for a terminal."""
        if self.baseline is None:
            return []
        lines = [f"against {', '.join(self.baseline.sources)}: {tallied(self.kinds)}"]
        lines += [f"  {c.label}: {c.key.name}: {c.explanation}" for c in self.regressions[:most]]
        hidden = len(self.regressions) - most
        return lines + [f"  and {hidden} more"] * (hidden > 0)
