"""Makes a case of a comparison whose result the user's own code computed."""

from dataclasses import replace

import ipuverify
from ipuverify._budget import BUDGETS_VERSION
from ipuverify._budget.comparing import Examination
from ipuverify._budget.options import Options
from ipuverify._jobs.calls.log import CallLog
from ipuverify._record.attempt import figures_of
from ipuverify._record.entries import CaseEntry, CaseStatus, RowEntry, TargetEntry
from ipuverify._spec.case import RowNames
from ipuverify._spec.names import OWN_FRONTEND, UNKNOWN_TARGET, row_id


def under_run(log: CallLog, options: Options) -> Options:
    """With the run's tolerances, and what selects among them, where the call names none."""
    return replace(
        options,
        op=options.op or log.op,
        target=options.target or ("emulator" if log.emulated() else ""),
        tolerances=options.tolerances or log.tolerances,
    )


def note(log: CallLog, op: str, found: Examination, message: str) -> CaseEntry:
    """Adds a case to the log. It has a `reason` if a waiver covers it."""
    target, lowering = _target(log), found.lowering
    partials = lowering.partials if found.dtype == "float16" else "float32"
    row = RowNames(
        op, log.test.partition("::")[0], OWN_FRONTEND, found.dtype, partials, target.target
    )
    # A baseline knows a case by its parameters, so they say which call of which test this is.
    call = f"{log.test}#{len(log.cases) + 1}"
    case = CaseEntry(
        **row._asdict(),
        test=log.test,
        id=f"{row_id(op, *row[2:])}-{call}",
        params={"call": call, "shapes": list(map(list, found.shapes))},
        rounding=lowering.rounding,
        replicas=found.replicas,
        group_size=lowering.most_shards,
        status=CaseStatus(found.verdict.status),
        message=None if found.verdict.ok else message,
        comparisons=1,
        figures=figures_of(found.verdict),
    )
    log.waivers.excuse(case, sdk_version=None)
    limits = RowEntry(**row._asdict(), limits=found.limits.as_dict(), budgets=BUDGETS_VERSION)
    log.entries += [target, limits, case]
    return case


def _target(log: CallLog) -> TargetEntry:
    """An array does not say which device made it, whatever `target=` the test has named."""
    if log.emulated():
        versions: dict[str, str | None] = {"ipuverify": ipuverify.__version__}
        return TargetEntry(
            target="emulator", engine="CPU emulator", emulated=True, versions=versions
        )
    engine = "results that the tests computed themselves, on a device that is not known"
    return TargetEntry(target=UNKNOWN_TARGET, engine=engine, emulated=False)
