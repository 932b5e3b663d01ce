"""`junit.xml`: the run's tests, what was not verified, and each row against the baseline."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from xml.etree import ElementTree

from ipuverify._errors import ExitStatus
from ipuverify._record.entries import CaseStatus, Ending
from ipuverify._record.run import Run
from ipuverify._record.status import Standing
from ipuverify._report.changes import ChangeKind
from ipuverify._report.report import GAP_LABELS, Report
from ipuverify._words import first_line, printable

_OF_CASE = {
    CaseStatus.PASS: None,
    CaseStatus.FAIL: "failure",
    CaseStatus.WAIVED: "skipped",
    CaseStatus.SKIPPED: "skipped",
}
_OF_TEST = {Ending.PASSED: None, Ending.FAILED: "failure", Ending.VANISHED: "failure"}


class _Test(NamedTuple):
    """`result` is "failure", "error", "skipped", or None for a pass."""

    name: str
    result: str | None
    message: str = ""
    seconds: float = 0


def junit_xml(report: Report) -> str:
    root = ElementTree.Element("testsuites", name="ipuverify")
    suite = _suite(root, "ipuverify", _tests(report.run))
    properties = ElementTree.Element("properties")
    for machine in report.run.machines:
        name, value = printable(machine.name), printable(report.describe(machine))
        ElementTree.SubElement(properties, "property", name=name, value=value)
    suite.insert(0, properties)
    _suite(root, "ipuverify.unverified", _gaps(report))
    _suite(root, "ipuverify.regressions", _regressions(report))
    for total in ("tests", "failures", "errors"):
        root.set(total, str(sum(int(suite.attrib[total]) for suite in root)))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _tests(run: Run) -> Iterator[_Test]:
    lost = {case.test for _, case in run.cases(CaseStatus.LOST)}
    for test in run.tests:
        result = _OF_TEST.get(test.outcome, "error" if test.test in lost else "skipped")
        result = "error" if test.no_verdict else result
        yield _Test(test.test, result, test.message or "", test.seconds)
    for case in run.parts:
        yield _Test(case.test, _OF_CASE.get(case.status, "error"), case.message or "")


def _gaps(report: Report) -> Iterator[_Test]:
    for gap in report.gaps:
        result = "error" if gap.standing in (Standing.NO_VERDICT, Standing.LOST) else "skipped"
        yield _Test(gap.name, result, f"{GAP_LABELS[gap.standing]}: {gap.why}")


def _regressions(report: Report) -> Iterator[_Test]:
    for change in report.changes:
        unsure = change.kind in (ChangeKind.NOT_COMPARABLE, ChangeKind.NEWLY_WAIVED)
        result = "failure" if change.regression else "skipped" if unsure else None
        yield _Test(change.key.name, result, f"{change.kind}: {change.detail}")
    # Whatever else keeps the run from passing must show in a viewer that sees only this file.
    status, title, text = report.headline
    explained = report.run.finished and (report.failures or report.regressions)
    result = None if status == ExitStatus.VERIFIED or explained else "error"
    yield _Test("the run is complete", result, "\n".join([f"{title}: {text}", *report.unfinished]))


def _suite(root: ElementTree.Element, name: str, tests: Iterable[_Test]) -> ElementTree.Element:
    suite = ElementTree.SubElement(root, "testsuite", name=name)
    results: Counter[str | None] = Counter()
    for test in tests:
        results[test.result] += 1
        file, found, rest = printable(test.name).partition("::")
        names = {"classname": file, "name": rest} if found else {"classname": name, "name": file}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{test.seconds:.3f}")
        if test.result:
            text = printable(test.message)
            ElementTree.SubElement(case, test.result, message=first_line(text)).text = text
    suite.set("tests", str(results.total()))
    for total, result in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(results[result]))
    return suite
