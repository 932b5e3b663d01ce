"""PopRT's compiler and runner, emulated."""

from __future__ import annotations

import importlib as _importing
from typing import Any as _Any

import popart as _popart  # noqa: F401  (makes ipuverify importable)

_EMULATED = True
__version__ = "1.5.0+emulated"


def __getattr__(name: str) -> _Any:
    """The submodules load on first use, as they need more than numpy."""
    if name in ("compiler", "runtime"):
        return _importing.import_module(f"{__name__}.{name}")
    raise AttributeError(f"poprt.{name} does not exist or is not implemented by the emulator")
