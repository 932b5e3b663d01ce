"""The parts of PopART that popxl programs use, emulated."""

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
from ._options import CommGroupType, DataType, SessionOptions, VariableSettings, VirtualGraphMode


def getLogger(name: str = "all") -> _logging.Logger:
    return _logging.getLogger(f"popart.{name}")


def versionString() -> str:
    return __version__


def __getattr__(name: str) -> _Any:
    """The ONNX half of the API loads on first use, as it needs more than numpy."""
    if not name.startswith("_") and _importing.find_spec("popart._inference"):
        inference = __import__("popart._inference", fromlist=[name])
        if hasattr(inference, name):
            return getattr(inference, name)
    raise AttributeError(f"popart.{name} does not exist or is not implemented by the emulator")
