"""Programs may import this for their annotations. Every name in it raises when used."""

from typing import Any as _Any

from ipuverify._emulator.unimplemented import missing as _missing


def __getattr__(name: str) -> _Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return _missing(f"{__name__}.{name}")
