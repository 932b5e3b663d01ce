"""The `verify` fixture: runs the cases of one test and keeps their entries for the record."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ipuverify._budget import Limits
from ipuverify._engine.check import Check
from ipuverify._engine.outcome import Outcome
from ipuverify._errors import Mismatch, UsageError
from ipuverify._jobs.suites.profiles import Profile
from ipuverify._record.attempt import Entry, attempt, context, describe
from ipuverify._spec.case import Case, Row
from ipuverify._spec.data import USUAL_DISTRIBUTIONS
from ipuverify._targets.base import Target

# How many more cases may be run to shrink a failure: in general, and where each is a compile.
SHRINK_LIMIT, SCARCE_SHRINK_LIMIT = 300, 8


@dataclass(frozen=True)
class Failure:
    check: Check
    entry: Entry
    outcome: Outcome


@dataclass(frozen=True)
class Crash:
    entry: Entry
    error: Exception


@dataclass(repr=False)
class Verifier:
    """Call it with a case. It raises AssertionError if a replica leaves the error budget."""

    row: Row
    target: Target
    limits: Limits
    profile: Profile
    test: str
    # Added to a case's seed, unless it is one that runs of all seeds have in common.
    offset: int = 0
    is_common: Callable[[], bool] = lambda: False
    # Whether a case stands for itself alone, and is neither reseeded nor given more inputs.
    fixed: bool = False
    # Returns the reason for which a failing entry is waived, if it is.
    waiver: Callable[[Entry], str | None] = lambda entry: None
    entries: list[Entry] = field(default_factory=list)
    # If this is a list, cases are put in it and not run.
    drawn: list[Case] | None = None
    # The latest failure, which is the smallest once Hypothesis has finished.
    failure: Failure | None = None
    _last: Entry | None = None
    _shrunk: dict[str, Failure | Crash | None] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"verify[{self.row.id}]"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis would otherwise print every field."""
        printer.text(repr(self))

    def __call__(self, case: Case, *, fixed: bool = False) -> None:
        """A `fixed` case is run as it stands, whatever the run's seed and target."""
        __tracebackhide__ = True
        if not isinstance(case, Case):
            raise UsageError(f"verify takes an ipuverify.Case, not a {type(case).__name__}")
        key = self.row.case_id(case)
        limit = SCARCE_SHRINK_LIMIT if self.target.scarce else SHRINK_LIMIT
        if key in self._shrunk:
            result = self._shrunk[key]
        elif len(self._shrunk) > limit:
            return
        else:
            variants = [case] if fixed or self.fixed else self._variants(case)
            result = next(filter(None, map(self._run, variants)), None)
            if result or self._shrunk:
                self._shrunk[key] = result
        if result is None:
            return
        self.failure = result if isinstance(result, Failure) else None
        self._last = result.entry
        if isinstance(result, Failure):
            raise Mismatch(f"{result.entry['id']}: {result.outcome}")
        raise result.error

    def each(self, cases: Iterable[Case]) -> None:
        """Verifies an enumeration. Where each case is a compile, a seeded sample of it."""
        __tracebackhide__ = True
        cases = list(cases)
        if self.target.scarce and not self.fixed:
            fitting = [c for c in cases if self.target.fits(self._replicas(c))] or cases
            count = min(len(fitting), self.profile.shapes)
            cases = random.Random(self.offset).sample(fitting, count)
        for case in cases:
            self(case)

    def finished_entries(self) -> list[Entry]:
        """Every case up to the first failure, and then only the smallest failure."""
        last = [self._last] if self._last else []
        return [*context(self.row, self.target, self.limits), *self.entries, *last]

    def _replicas(self, case: Case) -> int:
        return Check(self.row, case, self.target, self.limits).replicas

    def _variants(self, case: Case) -> list[Case]:
        case = case if self.is_common() else replace(case, seed=case.seed + self.offset)
        if not self.target.scarce:
            return [case]
        usual = case.distribution in USUAL_DISTRIBUTIONS
        names = USUAL_DISTRIBUTIONS if usual else (case.distribution,)
        first = names.index(case.distribution)
        return [
            replace(case, distribution=names[(first + i) % len(names)], seed=case.seed + i)
            for i in range(self.profile.inputs)
        ]

    def _run(self, case: Case) -> Failure | Crash | None:
        if self.drawn is not None:
            self.drawn.append(case)
            return None
        check = Check(self.row, case, self.target, self.limits)
        try:
            entry, outcome = attempt(check, self.test)
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            return Crash(
                describe(check, self.test) | {"status": "error", "message": message}, error
            )
        if outcome and outcome.status == "fail":
            reason = self.waiver(entry)
            if reason is None:
                return Failure(check, entry, outcome)
            entry |= {"status": "waived", "reason": reason}
        if self._last is None:
            self.entries.append(entry)
        return None
