"""Before the first test: is the SDK there? After that: is there time left?"""

from __future__ import annotations

import random
import re
import sys
import time
from functools import cached_property
from typing import Any

import pytest

from ipuverify._errors import ExitStatus, Unavailable, UsageError
from ipuverify._plugin.options import OUT_OF_TIME
from ipuverify._targets import TARGETS, needs_worker
from ipuverify._targets.settings import Settings, configured_in

# Under xdist the controller sees only ids.
_ROW = re.compile(rf"-(popxl|poprt|torch|deepspeed)-[\w-]+-({'|'.join(TARGETS)})[]-]")


class Hardware:
    """Does nothing, and checks no setting, in a run that has no row."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._checked = False
        self._shared_run: str | None = None
        self._worker = getattr(config, "workerinput", {})
        self._started = time.monotonic() - self._worker.get("ipuverify_elapsed", 0)
        run = {"started": self._started, "shared_run": self._worker.get("testrunuid")}
        config.option.ipuverify_configured = configured_in(config) | {"run": run}

    @cached_property
    def _settings(self) -> Settings:
        return Settings.of(self._config.option)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["ipuverify_elapsed"] = time.monotonic() - self._started
        self._shared_run = node.workerinput["testrunuid"]

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Under a time limit the seed picks the order, so that no row is left out every night."""
        places = [index for index, item in enumerate(items) if _ROW.search(item.nodeid)]
        try:
            if not places or self._settings.max_minutes is None:
                return
        except UsageError:
            return  # The controller reports it.
        rows = [items[index] for index in places]
        random.Random(self._config.option.ipuverify_seed).shuffle(rows)
        for index, item in zip(places, rows, strict=True):
            items[index] = item

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not self._worker and not self._config.option.collectonly:
            self._check([item.nodeid for item in session.items], start=True)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_node_collection_finished(self, node: Any, ids: list[str]) -> None:
        """No test has been handed out yet, so addons compiles its C++ once, here.

        Another machine's SDK cannot be seen from here. If it has none, its cases are lost.
        """
        if not self._checked:
            self._checked = bool(node.gateway.spec.popen)
            self._check(ids, start=self._checked)
            _shut_down()

    def _check(self, ids: list[str], *, start: bool) -> None:
        rows = {match.groups() for match in map(_ROW.search, ids) if match}
        try:
            for name in sorted({target for _, target in rows}):
                if needs_worker(name, self._settings) and start:
                    self._start(name, {frontend for frontend, target in rows if target == name})
        except UsageError as error:
            pytest.exit(str(error), ExitStatus.USAGE)
        except Unavailable as error:
            pytest.exit(str(error), ExitStatus.NOTHING_COMPARED)

    def _start(self, name: str, frontends: set[str]) -> None:
        from ipuverify._targets.sdk import connect

        target = connect(name, self._settings)
        lacks = [why for each, why in target.missing_frontends().items() if each in frontends]
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line("\n  ".join([f"{name}: {target.introduce()}", *lacks]))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if _ROW.search(item.nodeid) and self._settings.seconds_left() <= 0:
            pytest.skip(OUT_OF_TIME)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        _shut_down()

    def pytest_unconfigure(self) -> None:
        if self._shared_run and "ipuverify._targets.lease" in sys.modules:
            from ipuverify._targets.lease import lease_file

            lease_file(self._shared_run).unlink(missing_ok=True)


def _shut_down() -> None:
    if sdk := sys.modules.get("ipuverify._targets.sdk"):
        sdk.shut_down()
