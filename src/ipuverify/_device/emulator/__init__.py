"""A CPU stand-in for popxl, popxl-addons and the parts of popart that they expose.

The stand-in packages sit in `sdk/`, which is on nobody's path until `activate` or `environment`
puts it there. Everything below this package needs only Python 3.8 and numpy.
"""

from __future__ import annotations

import os
import sys
import warnings

SDK_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "sdk")
SEED_VARIABLE = "IPUVERIFY_EMULATOR_SEED"
IPUS_VARIABLE = "IPUVERIFY_EMULATOR_IPUS"
CAPTURE_VARIABLE = "IPUVERIFY_EMULATOR_CAPTURE"


class KnownDefectWarning(UserWarning):
    """The program met a defect of the SDK, which the emulator reproduces."""


class SdkError(Exception):
    """What the SDK's C++ layer refuses. Programs know it as `popart.popart_exception`."""


class AbortedRun(SdkError):
    """What aborts a run. Programs know it as `popart.poplar_application_runtime_error`."""


def warn_of_defect(message: str) -> None:
    """Warn, pointing at the first frame outside the emulator."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(os.path.dirname(SDK_FOLDER)):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"SDK 3.4 defect, reproduced: {message}", KnownDefectWarning, stacklevel=level)


def provide_submodules(module: str, *names: str) -> None:
    """Let `module` stand for the files into which the SDK splits it."""
    sys.modules.update((f"{module}.{name}", sys.modules[module]) for name in names)


def whole_number_setting(variable: str) -> int | None:
    """The environment variable's value, or None if it is unset or blank."""
    text = os.environ.get(variable, "").strip()
    if text and not (text.isascii() and text.isdigit()):
        raise ValueError(f"{variable} must be a whole number, 0 or more, not {text!r}")
    return int(text) if text else None


_chosen_seed: list[int | None] = []  # empty until `set_seed` overrules the environment


def set_seed(seed: int | None) -> None:
    """Choose the unpromised orders and the rounding noise of later runs. None is natural order."""
    _chosen_seed[:] = [None if seed is None else int(seed)]


def get_seed() -> int | None:
    return _chosen_seed[0] if _chosen_seed else whole_number_setting(SEED_VARIABLE)


_runs = 0


def count_run() -> None:
    global _runs
    _runs += 1


def runs_so_far() -> int:
    """How many times this process has run an emulated session of any kind."""
    return _runs


def activate() -> None:
    """Make `import popxl` find the emulator in this process."""
    for name in ("popxl", "popart"):
        module = sys.modules.get(name)
        if module is not None and not getattr(module, "_EMULATED", False):
            raise RuntimeError(f"cannot emulate: another {name} is already imported ({module!r})")
    if sys.path[:1] != [SDK_FOLDER]:
        sys.path[:] = [SDK_FOLDER, *(entry for entry in sys.path if entry != SDK_FOLDER)]


def environment(seed: int | None = None) -> dict[str, str]:
    """The variables to add to a child's environment so that it, and its children, are emulated."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    path = [SDK_FOLDER, *(entry for entry in inherited if entry not in ("", SDK_FOLDER))]
    return {"PYTHONPATH": os.pathsep.join(path), SEED_VARIABLE: "" if seed is None else str(seed)}
