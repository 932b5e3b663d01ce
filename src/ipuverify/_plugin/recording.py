"""On the controller: writes the run's record, and sets the exit status from it."""

from __future__ import annotations

import json
import re
import signal
import sys
from threading import current_thread, main_thread
from typing import TYPE_CHECKING, Any

import pytest

from ipuverify._errors import ExitStatus, UsageError
from ipuverify._targets import FRONTENDS, SDK_TARGETS

if TYPE_CHECKING:
    from ipuverify._budget import Tolerances
    from ipuverify._record.writer import RecordWriter

# Under xdist the controller sees only ids, so a test with a row is known by its id.
_ROW = re.compile(
    "|".join(rf"-({'|'.join(ends)})-[\w-]+-{target}[]-]" for target, ends in FRONTENDS.items())
)


class Recording:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.record: RecordWriter | None = None
        self._tolerances: Tolerances | None = None
        self._interrupted = False

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # This is also called while an error, such as a mistyped -k, is ending the run.
        if sys.exception() is None:
            self._begin([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._begin(ids)

    def _begin(self, ids: list[str]) -> None:
        options = self.config.option
        # Without its folder, a test has the same name on every machine.
        tests = [re.sub(r"^[^:]*/", "", name) for name in ids if _ROW.search(name)]
        if self.record or not tests or options.collectonly:
            return
        from ipuverify._record.waivers import Waivers
        from ipuverify._record.writer import RecordWriter, new_folder

        runs = self.config.rootpath / self.config.getini("ipuverify_runs")
        profile, seed = options.ipuverify_profile, options.ipuverify_seed
        try:
            if options.ipuverify_tolerances:
                from ipuverify._budget import Tolerances

                self._tolerances = Tolerances.load(options.ipuverify_tolerances)
            self.record = RecordWriter(
                options.ipuverify_out or new_folder(runs),
                waivers=Waivers.load(options.ipuverify_waivers),
                reports=options.ipuverify_reports,
                like=options.ipuverify_like,
                command="suites",
                profile=profile,
                seed=seed,
                tests=len(tests),
                selection=_is_selection(self.config),
            )
        except UsageError as error:
            pytest.exit(str(error), ExitStatus.USAGE)
        self.record.add({"type": "plan", "tests": tests})
        self._heed_interrupts()
        if terminal := self.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line(f"ipuverify: {profile} profile, seed {seed}")

    def _heed_interrupts(self) -> None:
        """Python drops a KeyboardInterrupt that lands in Hypothesis's garbage collection hook."""

        def interrupt(*_: Any) -> None:
            self._interrupted, self._session.shouldstop = True, "interrupted"
            raise KeyboardInterrupt

        usual = signal.default_int_handler
        if signal.getsignal(signal.SIGINT) is usual and current_thread() is main_thread():
            signal.signal(signal.SIGINT, interrupt)
            self.config.add_cleanup(lambda: signal.signal(signal.SIGINT, usual))  # type: ignore[arg-type]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        ends_test = report.when == "call" or not report.passed
        if self.record is None or not ends_test or not _ROW.search(report.nodeid):
            return
        entries = json.loads(getattr(report, "ipuverify", "[]"))
        outcome = "xfailed" if hasattr(report, "wasxfail") and report.skipped else report.outcome
        name = next((entry["test"] for entry in entries if "test" in entry), report.nodeid)
        test = {"test": name, "outcome": outcome, "seconds": round(report.duration, 3)}
        self.record.add(*entries, {"type": "test", **test, "message": _message(report)})

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self.record is None:
            return
        if exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            session.exitstatus = self.record.tally.status(failed=bool(exitstatus))
        if self._interrupted:
            session.exitstatus = ExitStatus.INTERRUPTED
        ops = {key.op for key in self.record.run.rows}
        for op in self._tolerances.unused(ops) if self._tolerances else ():
            self.record.warn(f"the tolerance row for the op {op!r} applied to no case")
        stopped = bool(session.shouldstop or session.shouldfail) or exitstatus not in (0, 1)
        session.exitstatus = self.record.finish(session.exitstatus, complete=not stopped)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.record is not None:
            terminalreporter.section("ipuverify")
            for line in self.record.summary():
                terminalreporter.write_line(line)


def _is_selection(config: pytest.Config) -> bool:
    """Whether tests were left out on purpose. `-m ipu_hw` is all that there is of that target."""
    options = config.option
    return bool(
        options.keyword
        or options.deselect
        or options.markexpr not in ("", *SDK_TARGETS)
        or getattr(options, "lf", False)
        or config.args_source == config.ArgsSource.ARGS
    )


def _message(report: pytest.TestReport) -> str | None:
    if hasattr(report, "wasxfail"):
        return report.wasxfail
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    return report.longreprtext or None
