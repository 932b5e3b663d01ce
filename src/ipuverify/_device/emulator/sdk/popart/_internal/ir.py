"""Beyond the few defined, every name here can be imported and raises when used."""

import enum as _enum
import types as _types
from typing import Any as _Any

from ipuverify._device.emulator.ops.collectives import Group as _Group
from ipuverify._device.emulator.unimplemented import missing as _missing

ReplicaGrouping = _Group
TensorType = _enum.Enum("TensorType", "ActGrad Const Stream Unknown Variable N")
patterns = _types.SimpleNamespace(
    Patterns=lambda level: _types.SimpleNamespace(level=level),
    PatternsLevel=_enum.Enum("PatternsLevel", "NoPatterns Minimal Default All"),
)


def __getattr__(name: str) -> _Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return _missing(f"{__name__}.{name}")
