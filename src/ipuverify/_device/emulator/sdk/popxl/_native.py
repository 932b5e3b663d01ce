"""The little of PopART's C++ IR that popxl programs are known to reach for."""

from __future__ import annotations

from typing import Any

import popart

from ._schedule import apply_identity_patterns
from .graph import Graph


class NativeIr:
    """`ir._pb_ir`"""

    def __init__(self, graphs: list[Graph]) -> None:
        self._graphs = graphs
        self._options = popart.SessionOptions()
        self._options.enableInplaceAmbiguityChecking = True
        self._optional_patterns = False

    def getSessionOptions(self) -> Any:
        return self._options

    def getAllGraphs(self) -> list[Graph]:
        return list(self._graphs)

    def setPatterns(self, patterns: Any) -> None:
        self._optional_patterns = patterns.level.name in ("Default", "All")

    def applyPreAliasPatterns(self, graph: Graph) -> None:
        if self._optional_patterns:
            apply_identity_patterns(graph)

    def logIr(self) -> None:
        """The emulator keeps no log."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the emulator does not implement Ir._pb_ir.{name}")


class NativeSession:
    """`session._pb_session`"""

    def setEngineIsLoaded(self, isLoaded: bool) -> None:
        """There is no engine. Weights are written again whenever a session attaches."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the emulator does not implement Session._pb_session.{name}")
