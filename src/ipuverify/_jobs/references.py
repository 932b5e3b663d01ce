"""Finds a torch reference that a command names."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from ipuverify._errors import UsageError
from ipuverify._words import first_line


def load_reference(address: str) -> Callable[..., Any]:
    """`address` is MODULE:NAME, where the module is looked for in this folder first."""
    module, _, name = address.partition(":")
    if not module or not name:
        raise UsageError(f"--reference is {address!r}; name it as MODULE:FUNCTION")
    sys.path.insert(0, os.getcwd())
    try:
        reference = getattr(importlib.import_module(module.removesuffix(".py")), name)
    except Exception as error:  # The user's module may raise anything.
        reason = first_line(f"{type(error).__name__}: {error}")
        raise UsageError(f"cannot load the reference {address}: {reason}") from None
    if not callable(reference):
        raise UsageError(f"{address} is a {type(reference).__name__}, not a function or a module")
    return reference
