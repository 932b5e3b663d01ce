"""The ways that a command can end."""

from enum import IntEnum


class Status(IntEnum):
    """Exit statuses of every command, and of a pytest run of the suites."""

    VERIFIED = 0
    MISMATCH = 1
    USAGE = 2
    DEVICE = 3
    NOTHING_COMPARED = 5


class UsageError(ValueError):
    """Bad usage or input. The message names the cause; commands print it without a traceback."""


class DeviceError(RuntimeError):
    """A device or worker let a case down, so nothing is known about its numbers."""
