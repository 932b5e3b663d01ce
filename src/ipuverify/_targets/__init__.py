"""Where graphs run."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from ipuverify._errors import require_choice
from ipuverify._spec.names import SDK_TARGETS, TARGETS
from ipuverify._targets.settings import Settings

if TYPE_CHECKING:
    from ipuverify._targets.base import Target


def open_target(name: str, options: object = None) -> Target:
    """`options` are a command's parsed arguments, or pytest's. May raise Unavailable."""
    require_choice("the target", name, TARGETS)
    settings = Settings.of(options)
    if needs_worker(name, settings):
        from ipuverify._targets.sdk import connect

        return connect(name, settings)
    if name == "torch":
        from ipuverify._targets.eager import TorchTarget

        return TorchTarget(settings)
    from ipuverify._targets.emulated import EmulatorTarget

    sys.path[:0] = [folder for folder in settings.sdk_source if folder not in sys.path]
    return EmulatorTarget(settings)


def needs_worker(name: str, settings: Settings) -> bool:
    return name in SDK_TARGETS or (name == "emulator" and settings.emulator_python is not None)
