"""The parts of PopART that popxl programs and PopTransformer use, emulated."""

# ruff: noqa: E402, F401

import importlib.util as _importing
import logging as _logging
import os as _os
import sys as _sys
from typing import Any as _Any

_EMULATED = True
__version__ = "3.4.0+emulated"


def _load_ipuverify() -> None:
    """Import the package around this folder, which this interpreter may not have installed."""
    folder = _os.path.abspath(_os.path.join(__file__, *[_os.pardir] * 5))
    spec = _importing.spec_from_file_location("ipuverify", _os.path.join(folder, "__init__.py"))
    assert spec and spec.loader
    module = _sys.modules["ipuverify"] = _importing.module_from_spec(spec)
    spec.loader.exec_module(module)


if "ipuverify" not in _sys.modules:
    _load_ipuverify()

from ipuverify._device.emulator import AbortedRun as poplar_application_runtime_error
from ipuverify._device.emulator import SdkError as popart_exception

from ._devices import (
    DeviceConnectionType,
    DeviceInfo,
    DeviceManager,
    DeviceSelectionCriterion,
    DeviceType,
    SyncPattern,
)
from ._inference import AnchorReturnType, DataFlow, InferenceSession, PyStepIO, PyWeightsIO
from ._options import (
    CollectiveOperator,
    CommGroup,
    CommGroupType,
    DataType,
    SessionOptions,
    VariableRetrievalMode,
    VariableSettings,
    VirtualGraphMode,
)
from ._tensors import InputSettings, ReplicatedStreamMode, TensorInfo

_LEVELS = {"OFF": _logging.CRITICAL + 1, "TRACE": _logging.DEBUG}


class _Logger(_logging.LoggerAdapter):
    def setLevel(self, level: _Any) -> None:
        """PopART has two levels that Python lacks."""
        super().setLevel(_LEVELS.get(level, level))


def getLogger(name: str = "all") -> _Logger:
    return _Logger(_logging.getLogger(f"popart.{name}"), {})


def versionString() -> str:
    return __version__


def __getattr__(name: str) -> _Any:
    """The builder loads on first use, as it needs more than numpy."""
    if name == "Builder":
        from ._builder import Builder

        return Builder
    raise AttributeError(f"popart.{name} does not exist or is not implemented by the emulator")
