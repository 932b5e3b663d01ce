"""`--like RUN_DIR`: each test runs the cases that it had in that run, and draws none."""

from collections import defaultdict
from typing import Any

import pytest

from ipuverify._errors import UsageError
from ipuverify._plugin.running import VERIFIER, name_of
from ipuverify._record.history import latest_records
from ipuverify._record.reader import read_entries
from ipuverify._spec.case import Case, Row
from ipuverify._targets import TARGETS


class Like:
    """Unless they are given, the targets and the seed are those of the record."""

    def __init__(self, config: pytest.Config) -> None:
        self._cases: dict[str, list[Case]] = defaultdict(list)
        self._targets: dict[str, None] = {}
        options = config.option
        try:
            for record in latest_records(options.ipuverify_like):
                for entry in read_entries(record):
                    if entry["type"] == "start" and options.ipuverify_seed is None:
                        options.ipuverify_seed = entry.get("seed")
                    if entry["type"] == "case" and "part" not in entry:
                        self._cases[entry["test"]].append(Case.from_dict(entry))
                        self._targets[entry["target"]] = None
            if not self._cases:
                raise UsageError(f"{options.ipuverify_like} holds no cases of the suites to repeat")
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        known = [target for target in self._targets if target in TARGETS]
        options.ipuverify_target = options.ipuverify_target or known

    def _recorded(self, item: pytest.Item) -> list[Case] | None:
        """None for a test without a row. A target that the record lacks borrows another's cases."""
        row = getattr(getattr(item, "callspec", None), "params", {}).get("verify")
        if not isinstance(row, Row):
            return None
        targets = [row.target] if row.target in self._targets else self._targets
        stem = row.id.removesuffix(row.target)
        names = (name_of(item).replace(row.id, stem + target) for target in targets)
        return next((self._cases[name] for name in names if name in self._cases), [])

    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        config.hook.pytest_deselected(items=[item for item in items if self._recorded(item) == []])
        items[:] = [item for item in items if self._recorded(item) != []]

    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            terminalreporter.write_line(
                "no selected test has cases in that run: a target must have the same front ends, "
                "and tests of your own need their path"
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        __tracebackhide__ = True
        cases = self._recorded(pyfuncitem)
        if cases is None:
            return None
        verifier = pyfuncitem.stash[VERIFIER]
        verifier.fixed = True
        verifier.each(cases)
        return True
