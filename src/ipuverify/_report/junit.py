"""`junit.xml`: the run's tests, and then each row against the baseline."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from xml.etree import ElementTree

from ipuverify._record.run import Run
from ipuverify._report.report import Report
from ipuverify._words import printable

_OF_CASE = {"pass": None, "fail": "failure", "waived": "skipped", "skipped": "skipped"}
_OF_TEST = {"passed": None, "failed": "failure"}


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
    _suite(root, "ipuverify.regressions", _regressions(report))
    for total in ("tests", "failures", "errors"):
        root.set(total, str(sum(int(suite.attrib[total]) for suite in root)))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _tests(run: Run) -> Iterator[_Test]:
    lost = {entry["test"] for _, entry in run.cases("lost")}
    for test in run.tests:
        result = _OF_TEST.get(test["outcome"], "error" if test["test"] in lost else "skipped")
        yield _Test(test["test"], result, test.get("message") or "", test["seconds"])
    for _, case in run.layers:
        yield _Test(case["test"], _OF_CASE.get(case["status"], "error"), case.get("message") or "")


def _regressions(report: Report) -> Iterator[_Test]:
    for change in report.changes:
        skipped = "skipped" if change.kind == "not comparable" else None
        result = "failure" if change.regression else skipped
        yield _Test(change.key.name, result, f"{change.label}: {change.explanation}")
    # Whatever else keeps the run from passing must show in a viewer that sees only this file.
    status, title, text = report.headline
    explained = report.run.finished and (report.failures or report.regressions)
    result = "error" if status and not explained else None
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
            ElementTree.SubElement(case, test.result, message=text.partition("\n")[0]).text = text
    suite.set("tests", str(results.total()))
    for total, result in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(results[result]))
    return suite
