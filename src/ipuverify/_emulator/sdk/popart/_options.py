"""Session options."""

from __future__ import annotations

from typing import Any


class SessionOptions:
    """The options that the emulator acts on. The others steer the compiler, and are only kept."""

    def __init__(self) -> None:
        self.partialsTypeMatMuls = ""
        self.enableStochasticRounding = False
        self.enableStableNorm = False
        self.enableFloatingPointChecks = False
        self.groupNormStridedChannelGrouping = False
        self.enableInplaceAmbiguityChecking = False
        self.enableReplicatedGraphs = False
        self.replicatedGraphCount = 1
        self.enableDistributedReplicatedGraphs = False
        self.globalReplicationFactor = 1
        self.globalReplicaOffset = 0
        self.enableEngineCaching = False
        self.cachePath = "session_cache"
        self.numIOTiles = 0
        self.engineOptions: dict[str, Any] = {}
        self.convolutionOptions: dict[str, Any] = {}
        self.matmulOptions: dict[str, Any] = {}
        self.lstmOptions: dict[str, Any] = {}
        self.reportOptions: dict[str, Any] = {}
        self.gclOptions: dict[str, Any] = {}

    def getGlobalReplicationFactor(self) -> int:
        if self.enableDistributedReplicatedGraphs:
            return self.globalReplicationFactor
        return self.replicatedGraphCount if self.enableReplicatedGraphs else 1
