"""Where graphs run."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING

from ipuverify._errors import require_choice

if TYPE_CHECKING:
    from ipuverify._targets.base import Target
    from ipuverify._targets.settings import Settings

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
    """`options` are a command's parsed arguments, or pytest's. May raise Unavailable."""
    require_choice("the target", name, TARGETS)
    if name == "torch":
        return importlib.import_module(f"{__name__}.eager").connect(name, options)
    from ipuverify._targets.settings import Settings

    settings = Settings.of(options)
    if needs_worker(name, settings):
        return importlib.import_module(f"{__name__}.sdk").connect(name, settings)
    sys.path[:0] = [folder for folder in settings.sdk_source if folder not in sys.path]
    return importlib.import_module(f"{__name__}.emulated").connect(name, options)


def needs_worker(name: str, settings: Settings) -> bool:
    return name in SDK_TARGETS or (name == "emulator" and settings.emulator_python is not None)
