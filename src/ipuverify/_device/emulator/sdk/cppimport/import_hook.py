"""Importing this lets `import` find C++ files."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from typing import Iterable

from ._finder import find


class Hook:
    def find_spec(
        self, fullname: str, path: Iterable[str] | None, target: object = None
    ) -> ModuleSpec | None:
        return find(fullname, path, opt_in=True)


sys.meta_path.insert(0, Hook())
