"""The public functions whose calls are recorded."""

from collections.abc import Callable
from typing import Any

from ipuverify._budget.comparing import examine
from ipuverify._budget.options import Options
from ipuverify._errors import Mismatch
from ipuverify._jobs.calls.log import CallLog
from ipuverify._jobs.calls.noting import note, under_run


def assert_matches(
    actual: object, reference: Callable[..., Any], *inputs: object, **options: Any
) -> None:
    """Takes the arguments of `compare`, and raises AssertionError unless its verdict is `ok`.

    In a recorded run, the call is a case of the row that `op=` names, or else of its test's.
    """
    __tracebackhide__ = True
    log, given = CallLog.current, Options(**options)
    if log is not None:
        given = under_run(log, given)
    found = examine(actual, reference, inputs, given)
    case = log and note(log, given.op, found, str(found.verdict))
    if found.verdict.ok or (case and case.reason):
        return
    if log and case:
        log.raised.append(case)
    raise Mismatch(str(found.verdict))
