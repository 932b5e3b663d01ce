"""Finding the C++ source that an import names."""

from __future__ import annotations

import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Iterable


class _BindingLoader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        from popxl._cpp_ops import Binding

        return Binding(spec.name, Path(str(spec.origin)))

    def exec_module(self, module: ModuleType) -> None:
        """A binding's names are made when they are asked for."""


def find(name: str, folders: Iterable[str] | None, opt_in: bool) -> ModuleSpec | None:
    """A binding of PopART ops is stood in for, even if a build of it lies beside it."""
    places = list(sys.path if folders is None else folders)
    for folder in places:
        file = Path(folder, f"{name.rpartition('.')[2]}.cpp").absolute()
        source = file.read_bytes() if file.is_file() else b""
        if not source or (opt_in and b"cppimport" not in source.partition(b"\n")[0]):
            continue
        if b"popart" in source:
            return ModuleSpec(name, _BindingLoader(), origin=str(file))
        if PathFinder.find_spec(name, places) is None:
            raise ImportError(
                f"the emulator compiles nothing: build {file} first, with `python -m cppimport "
                "build` outside the emulator"
            )
    return None
