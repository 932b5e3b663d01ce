"""What the calls of one test found. This module imports nothing heavy."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from ipuverify._record.entries import CaseEntry, Entry
from ipuverify._record.waivers import Waivers


@dataclass
class CallLog:
    """
    Attributes:
        test: its name in the record.
        op: the row's name, for a call that gives none.
        emulated: whether the emulator has computed anything for this test.
        tolerances: the run's table, for a call that names none.
    """

    # The log of the test in progress, if the run is recorded.
    current: ClassVar["CallLog | None"] = None

    test: str
    op: str
    emulated: Callable[[], bool]
    tolerances: Path | None = None
    waivers: Waivers = field(default_factory=Waivers)
    entries: list[Entry] = field(default_factory=list)
    # The cases for which `assert_matches` raised in the test's own thread.
    raised: list[CaseEntry] = field(default_factory=list)
    # Whether the latest call was one of `locate` that a waiver covers.
    answer_waived: bool = False

    @property
    def cases(self) -> list[CaseEntry]:
        return [entry for entry in self.entries if isinstance(entry, CaseEntry)]

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        outer, CallLog.current = CallLog.current, self
        try:
            yield
        finally:
            CallLog.current = outer
