"""Session options."""

from __future__ import annotations

import os
from enum import Enum
from typing import Any

from ipuverify._device.emulator.ops.collectives import Group
from ipuverify._device.emulator.replicas import members

CommGroupType = Enum("CommGroupType", "All Consecutive Orthogonal Ungrouped")
VirtualGraphMode = Enum("VirtualGraphMode", "Off Manual Auto ExecutionPhases")
DataType = Enum(
    "DataType",
    "UINT8 INT8 UINT16 INT16 INT32 INT64 UINT32 UINT64 BOOL FLOAT FLOAT16 FLOAT8_143 FLOAT8_152 "
    "BFLOAT16 DOUBLE COMPLEX64 COMPLEX128 STRING UNDEFINED",
)

# These steer the compiler, or PopART's own training transforms. They can be set, to no effect.
_INERT = """
    accumulateOuterFragmentSettings accumulationAndReplicationReductionType accumulationFactor
    accumulatorTensorLocationSettings activationTensorLocationSettings aliasZeroCopy
    autoRecomputation automaticLossScalingSettings batchSerializationSettings bufferingDepthMap
    compileEngine constantWeights createImplicitPipeliningFwdOnlyProgram customCodeletCompileFlags
    customCodelets decomposeGradSum defaultBufferingDepth defaultPrefetchBufferingDepth
    delayVarUpdates disableGradAccumulationTensorStreams disableOptimizerStateTensorStreams
    dotChecks dotOpNames enableConstantFoldingOfMultipleConsumers enableEfficientOverlapIOTopoCons
    enableExplicitMainLoops enableFullyConnectedPass enableGradientAccumulation
    enableLoadAndOffloadRNGState enableMergeExchange enableNonStableSoftmax enableOutlining
    enableOutliningCopyCostPruning enablePipelining enablePrefetchDatastreams
    enableSupportedDataTypeCasting enableVariablesCaching ensureFp32LossScaleTensor
    executionPhaseSettings experimentalSettings explicitRecomputation exportPoplarComputationGraph
    exportPoplarVertexGraph finalDotOp firstDotOp groupHostSync hardwareInstrumentations
    instrumentWithHardwareCycleCounter kahnTieBreaker logDir
    meanAccumulationAndReplicationReductionStrategy mergeVarUpdate mergeVarUpdateMemThreshold
    optimizerStateTensorLocationSettings opxAliasChecking opxModifyChecking
    outlineSequenceBreakCost outlineThreshold prefetchBufferingDepthMap rearrangeAnchorsOnHost
    rearrangeStreamsOnHost replicatedCollectivesSettings
    scheduleNonWeightUpdateGradientConsumersEarly
    separateCallOpPdfs serializedPoprithmsAnnealGraphsDir serializedPoprithmsShiftGraphsDir
    stashAllTensorsInferencePipeline strictOpVersions subgraphCopyingStrategy swapLimitScheduler
    syntheticDataMode tensorLocationSettingsOverride timeLimitScheduler
    transitiveClosureOptimizationThreshold updatableNamedBuffers useHostCopyOps
    useLoopCandidateCreator virtualGraphMode virtualGraphSplitRatios weightTensorLocationSettings
    _enableRngStateManagement
"""


class SessionOptions:
    """As in the SDK, setting a name that is not an option is an AttributeError."""

    __slots__ = (
        *_INERT.split(),
        "cachePath",
        "convolutionOptions",
        "enableDistributedReplicatedGraphs",
        "enableEngineCaching",
        "enableFloatingPointChecks",
        "enableInplaceAmbiguityChecking",
        "enableReplicatedGraphs",
        "enableStableNorm",
        "enableStochasticRounding",
        "engineOptions",
        "gclOptions",
        "globalReplicaOffset",
        "globalReplicationFactor",
        "groupNormStridedChannelGrouping",
        "lstmOptions",
        "matmulOptions",
        "numIOTiles",
        "partialsTypeMatMuls",
        "replicatedGraphCount",
        "reportOptions",
        "throwIfLog2ScaleTensorNotInRange",
    )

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
        self.throwIfLog2ScaleTensorNotInRange = True
        cache = os.environ.get("POPXL_CACHE_DIR") or os.environ.get("POPART_CACHE_DIR")
        self.enableEngineCaching = bool(cache)
        self.cachePath = cache or "session_cache"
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

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the emulator has no value for the session option {name}")


class VariableSettings:
    """A constant grouping, as `ReplicaGrouping._to_variable_settings` gives it."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def isUsingCommGroup(self) -> bool:
        return False

    def getStride(self) -> int:
        return self._group.stride

    def getGroupSize(self) -> int:
        return self._group.size

    def groups(self, replicaCount: int) -> list[list[int]]:
        return [list(replicas) for replicas in members(self._group, replicaCount)]
