"""Rounding or bug? Numerical verification of IPU graphs against plain torch references.

This file also loads under the SDK's Python 3.8, without torch, so every name is imported on use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ipuverify._budget import Verdict, assert_matches, compare
    from ipuverify._case import Case
    from ipuverify._errors import UsageError
    from ipuverify._layer import Layer, Operand, Stage
    from ipuverify._placement import Split

__version__ = "0.1.0"
__all__ = [
    "Case",
    "Layer",
    "Operand",
    "Split",
    "Stage",
    "UsageError",
    "Verdict",
    "assert_matches",
    "compare",
]

_HOMES = {
    "Case": "_case",
    "Layer": "_layer",
    "Operand": "_layer",
    "Split": "_placement",
    "Stage": "_layer",
    "UsageError": "_errors",
    "Verdict": "_budget",
    "assert_matches": "_budget",
    "compare": "_budget",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ipuverify' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ipuverify.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
