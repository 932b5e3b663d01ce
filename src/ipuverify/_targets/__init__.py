"""Where graphs run."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ipuverify._errors import require_choice

if TYPE_CHECKING:
    from ipuverify._targets.base import Target

_IPU_FRONTENDS = ("popxl", "poprt")
FRONTENDS = {
    "emulator": _IPU_FRONTENDS,
    "torch": ("torch", "deepspeed"),
    "ipu_hw": _IPU_FRONTENDS,
    "ipu_model": _IPU_FRONTENDS,
}
TARGETS = tuple(FRONTENDS)
SDK_TARGETS = ("ipu_hw", "ipu_model")

running: Target | None = None
"""The target of the test in progress, so that strategies draw only what it has the devices for."""


def fits_running_target(replicas: int) -> bool:
    return running is None or running.fits(replicas)


def open_target(name: str, options: object = None) -> Target:
    """`options` are a command's parsed arguments, or pytest's."""
    require_choice("the target", name, TARGETS)
    module = {"emulator": "emulated", "torch": "eager"}.get(name, "sdk")
    return importlib.import_module(f"{__name__}.{module}").connect(name, options)
