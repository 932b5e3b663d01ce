"""The pytest plugin. Every project that has ipuverify installed loads it, so it imports nothing
heavy until a test asks for the `verify` fixture.
"""

from __future__ import annotations

import argparse
import importlib
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from ipuverify._errors import UsageError
from ipuverify._jobs.suites.profiles import PROFILES
from ipuverify._plugin.hardware import Hardware
from ipuverify._plugin.options import (
    RUNS,
    SDK_OPTIONS,
    add_run_options,
    add_sdk_options,
    destination,
)
from ipuverify._plugin.recording import Recording

if TYPE_CHECKING:
    from ipuverify._jobs.suites.verifier import Verifier

_MARKERS = (
    "layer(*layers): the layers, or names of built-in ones, that the `verify` fixture compares",
    "rows(**values): keep the rows whose frontend, dtype, partials or target is among these",
    "finding(reason): a fixed case that shows a known upstream defect, and so must fail",
    "ipu_hw: runs on IPUs, through the Poplar SDK",
    "ipu_model: runs on the Poplar SDK's simulator",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ipuverify")
    add_run_options(group.addoption, prefix="ipuverify-")
    group.addoption("--ipuverify-suites", action="store_true", help=argparse.SUPPRESS)
    parser.addini("ipuverify_runs", "folder that holds each run's folder", default=RUNS)
    add_sdk_options(group)
    for name, option in SDK_OPTIONS.items():
        kind: Any = "linelist" if "action" in option else "string"
        parser.addini(destination(name), option["help"], type=kind)


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    options = config.option
    if options.ipuverify_suites and config.args_source != config.ArgsSource.ARGS:
        config.args = list(importlib.import_module("ipuverify.suites").__path__)
    config.pluginmanager.register(Hardware(config), "ipuverify-hardware")
    if options.ipuverify_like:
        from ipuverify._plugin.like import Like

        config.pluginmanager.register(Like(config), "ipuverify-like")
    worker = getattr(config, "workerinput", None)
    if worker is not None:
        options.ipuverify_seed = worker["ipuverify_seed"]
        return
    if options.ipuverify_seed is None:
        seed = PROFILES[options.ipuverify_profile].seed
        options.ipuverify_seed = secrets.randbelow(10**9) if seed is None else seed
    config.pluginmanager.register(Recording(config), "ipuverify-recording")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["ipuverify_seed"] = node.config.option.ipuverify_seed


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "verify" in metafunc.fixturenames and metafunc.definition.get_closest_marker("layer"):
        from ipuverify._plugin.rows import rows_for

        try:
            metafunc.parametrize("verify", rows_for(metafunc.definition), indirect=True)
        except UsageError as error:
            pytest.fail(f"{metafunc.definition.nodeid}: {error}", pytrace=False)


@pytest.fixture
def verify(request: pytest.FixtureRequest) -> Iterator[Verifier]:
    """Compares a case of the test's layer with its reference, on every replica, and records it."""
    if not hasattr(request, "param"):
        pytest.fail("a test that uses `verify` needs @pytest.mark.layer(...)", pytrace=False)
    from ipuverify._plugin.running import Running

    yield from Running.of(request.config).verifier(request)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Drops the tests that have no row on the selected targets."""
    items[:] = [item for item in items if not _lacks_row(item)]


def _lacks_row(item: pytest.Item) -> bool:
    params = getattr(getattr(item, "callspec", None), "params", {})
    return params.get("verify", ...) is None and item.get_closest_marker("layer") is not None
