"""The ways that a command can end."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum


class ExitStatus(IntEnum):
    """Exit statuses of every command, and of a pytest run of the suites."""

    VERIFIED = 0
    MISMATCH = 1
    USAGE = 2
    DEVICE = 3
    NO_VERDICT = 5
    INTERRUPTED = 130


class UsageError(ValueError):
    """Bad usage or input. The message names the cause; commands print it without a traceback."""


class Mismatch(AssertionError):
    """A graph's result is not explained by rounding."""


class DeviceError(RuntimeError):
    """A device or worker let a case down, so nothing is known about its numbers."""


class Unavailable(DeviceError):
    """The SDK or its IPUs are missing, so nothing can be compared. The message has the fix."""


class Unsupported(Exception):
    """A target cannot run this case. The message is the reason that it is skipped with."""


class OutOfTime(Unsupported):
    """The run's time limit has passed."""

    def __init__(self) -> None:
        super().__init__("--max-minutes ran out")


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if value not in list(choices):
        raise UsageError(f"{name} is {value!r}; use one of {', '.join(choices)}")
