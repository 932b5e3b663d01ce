"""How to reach the SDK: from the command line, else the environment, else pytest's settings."""

import argparse
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict

from ipuverify._errors import UsageError
from ipuverify._targets.options import SDK_OPTIONS, Option, destination

if TYPE_CHECKING:
    import pytest

_PROGRAMS = ("sdk-python", "emulator-python")
_ON_SDK_HOST = ("sdk-python", "sdk-enable", "poptransformer")
_PATHS = ("sdk-source", "emulator-python", *_ON_SDK_HOST)


class Configured(TypedDict, total=False):
    """What pytest knows: each option in its configuration file, the folder from which that file's
    paths start, and the fields of `Settings` that belong to the run.
    """

    options: dict[str, str | list[str]]
    folder: Path
    run: dict[str, Any]


@dataclass(frozen=True)
class Settings:
    """A field for each of `SDK_OPTIONS`."""

    sdk_python: str | None = None
    sdk_enable: tuple[str, ...] = ()
    sdk_host: str | None = None
    sdk_source: tuple[str, ...] = ()
    poptransformer: str | None = None
    emulator_python: str | None = None
    sdk_timeout: float = 900
    sdk_wait: float = 120
    max_ipus: int | None = None
    max_minutes: float | None = None
    # Under xdist, what its workers know each other by.
    shared_run: str | None = None
    started: float = field(default_factory=time.monotonic, compare=False)

    @classmethod
    def of(cls, options: object) -> Self:
        """`options` are a command's parsed arguments, or pytest's."""
        configured: Configured | None = getattr(options, "ipuverify_configured", None)
        if configured is None:
            configured = _ask_pytest() if hasattr(options, destination("sdk-python")) else {}
        values: dict[str, Any] = dict(configured.get("run", {}))
        remote = next((given for given, _, _ in _given("sdk-host", options, configured)), None)
        for name, option in SDK_OPTIONS.items():
            for given, origin, base in _given(name, options, configured):
                parsed = [_parse(option, value, origin) for value in given]
                if name in _PATHS and not (remote and name in _ON_SDK_HOST):
                    parsed = [_local_path(name, value, origin, base) for value in given]
                values[name.replace("-", "_")] = tuple(parsed) if option.many else parsed[0]
                break
        return cls(**values)

    def seconds_left(self) -> float:
        minutes = self.max_minutes or float("inf")
        return self.started + 60 * minutes - time.monotonic()


def configured_in(config: "pytest.Config") -> Configured:
    return Configured(
        options={name: config.getini(destination(name)) for name in SDK_OPTIONS},
        folder=config.inipath.parent if config.inipath else config.rootpath,
    )


def _given(
    name: str, options: object, configured: Configured
) -> Iterator[tuple[list[str], str, Path]]:
    """Each place that sets an option, strongest first: values, the name there, and its folder."""
    key, many = destination(name), SDK_OPTIONS[name].many
    variable = os.environ.get(key.upper(), "")
    places = (
        (getattr(options, key, None), f"--{name}", Path.cwd()),
        (variable.split(os.pathsep) if many else variable, key.upper(), Path.cwd()),
        (configured.get("options", {}).get(name), key, configured.get("folder", Path.cwd())),
    )
    for given, origin, base in places:
        each = given if isinstance(given, list) else [given]
        if values := [str(v).strip() for v in each if v is not None and str(v).strip()]:
            yield values, origin, base


def _parse(option: Option, text: str, origin: str) -> object:
    try:
        return option.parse(text)
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"{origin}: {error}") from None


def _local_path(name: str, text: str, origin: str, base: Path) -> str:
    if name in _PROGRAMS and os.sep not in text:
        return text
    # Links are kept, as a virtual environment's Python is one.
    path = os.path.abspath(base / os.path.expanduser(text))
    # The SDK's own paths are checked on use, so a laptop can share the IPU host's configuration.
    if name == "sdk-source" and not os.path.isdir(path):
        raise UsageError(f"{origin}: {path} is not a folder")
    return path


def _ask_pytest() -> Configured:
    """For a command that does not run under pytest: lets it find and read its configuration."""
    import pytest

    found = Configured()

    class Reader:
        @pytest.hookimpl(tryfirst=True)
        def pytest_cmdline_main(self, config: pytest.Config) -> int:
            if config.pluginmanager.has_plugin("ipuverify"):
                found.update(configured_in(config))
            return 0

    quietly = ["-s", "--noconftest", "-W", "ignore", "-o", "addopts=", "-o", "testpaths="]
    if pytest.main(quietly, plugins=[Reader()]):
        raise UsageError("cannot read pytest's configuration")
    return found
