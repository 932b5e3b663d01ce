"""cppimport, as popxl programs use it to load their own C++ ops. It compiles nothing."""

from __future__ import annotations

import importlib as _importlib
from importlib.util import module_from_spec as _module_from_spec
from pathlib import Path as _Path
from types import ModuleType as _ModuleType

from . import _finder

settings: dict[str, object] = {}


def imp(fullname: str, opt_in: bool = False) -> _ModuleType:
    parent = fullname.rpartition(".")[0]
    spec = _finder.find(
        fullname, _importlib.import_module(parent).__path__ if parent else None, opt_in
    )
    return _importlib.import_module(fullname) if spec is None else _module_from_spec(spec)


def imp_from_filepath(filepath: str, fullname: str | None = None) -> _ModuleType:
    file = _Path(filepath)
    spec = _finder.find(fullname or file.stem, [str(file.parent)], opt_in=False)
    if spec is None:
        raise ImportError(f"{filepath} is not the C++ source of a PopART op")
    return _module_from_spec(spec)


def force_rebuild(to: bool = True) -> None:
    """Nothing is built."""


def __getattr__(name: str) -> object:
    raise AttributeError(f"cppimport.{name} does not exist or is not implemented by the emulator")
