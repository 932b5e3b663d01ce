"""PopRT's compiler and runner, emulated."""

from __future__ import annotations

import ctypes as _ctypes
import importlib as _importing
import os as _os
from typing import Any as _Any

import popart as _popart  # also makes ipuverify importable

_EMULATED = True
__version__ = "1.5.0+emulated"

_load_library = _ctypes.cdll.LoadLibrary


def _load_unless_built_in(name: _Any) -> _Any:
    """PopTransformer's library cannot be built without the SDK. The emulator has all its ops."""
    if _popart._EMULATED and name and _os.path.basename(name) == "custom_ops.so":
        return _ctypes.CDLL(None)
    return _load_library(name)


_ctypes.cdll.LoadLibrary = _load_unless_built_in  # type: ignore[method-assign]


def __getattr__(name: str) -> _Any:
    """The submodules load on first use, as they need more than numpy."""
    if name in ("compiler", "runtime", "utils"):
        return _importing.import_module(f"{__name__}.{name}")
    raise AttributeError(f"poprt.{name} does not exist or is not implemented by the emulator")
