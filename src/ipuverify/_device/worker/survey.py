"""Loads the SDK, and says what there is."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import importlib
import json
import platform
import sys
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Iterator

import numpy as np

from ipuverify._device.worker.cache import cache_home
from ipuverify._device.worker.program import COMPILERS

# What each front end imports. Addons compiles each C++ op when its package is first imported.
_IMPORTS = {
    "popxl": (
        "popxl",
        "popxl_addons",
        "popxl_addons.ops.replicated_all_reduce_TP",
        "popxl_addons.ops.layer_norm_distributed",
    ),
    "poprt": ("poprt.compiler", "poprt.runtime", "onnx"),
}


@dataclass(frozen=True)
class Facts:
    """`missing` has the reason for which each front end cannot run; "sdk", if none can."""

    missing: dict[str, str] = field(default_factory=dict)
    emulated: bool = False
    versions: dict[str, str | None] = field(default_factory=dict)
    ipus: int | None = None
    chip: str | None = None
    host: str | None = None


def survey(device: str) -> Facts:
    with _one_at_a_time():
        # PopART refuses to load after onnx, so it goes first.
        if trouble := _trouble("popart"):
            return Facts(missing={"sdk": trouble})
        troubles = {
            name: _trouble(*modules, COMPILERS[name].partition(":")[0])
            for name, modules in _IMPORTS.items()
        }
    popart = sys.modules["popart"]
    packages = [sys.modules.get(name) for name in ("popart", "popxl", "poprt")]
    emulated = any(getattr(package, "_EMULATED", False) for package in packages)
    if int(np.__version__.split(".")[0]) >= 2 and not emulated:
        troubles["popxl"] = f"it needs numpy below 2, and this is {np.__version__}"
    versions = {
        "sdk": str(popart.versionString()),
        "addons": None if troubles["popxl"] else _addons_version(),
        "poprt": None if troubles["poprt"] else _poprt_version(),
        "python": platform.python_version(),
        "numpy": np.__version__,
    }
    manager = popart.DeviceManager()
    if device == "ipu_model":
        ipus, found = None, [manager.createIpuModelDevice({"numIPUs": 1})]
    else:
        found = manager.enumerateDevices(numIpus=1)
        ipus = len(found)
    return Facts(
        missing={name: trouble for name, trouble in troubles.items() if trouble},
        emulated=emulated,
        versions=versions,
        ipus=ipus,
        chip=str(found[0].ipuVersion) if found else None,
        host=platform.node(),
    )


def _trouble(*modules: str) -> str | None:
    for module in modules:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:  # cppimport exits when the compiler fails.
            return f"import {module}: {' '.join(str(error).split())[:300]}"
    return None


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    """Keeps the workers of one host from compiling addons' ops over each other."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            cache_home().mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(open(cache_home() / "import.lock", "w"))
            fcntl.lockf(lock, fcntl.LOCK_EX)
        yield


def _addons_version() -> str:
    """Addons has no version number: this is the commit that pip installed, or else a digest."""
    with contextlib.suppress(metadata.PackageNotFoundError, KeyError, ValueError):
        origin = metadata.distribution("popxl-addons").read_text("direct_url.json")
        return str(json.loads(origin or "{}")["vcs_info"]["commit_id"])[:12]
    digest = hashlib.sha256()
    for path in sorted(Path(str(sys.modules["popxl_addons"].__file__)).parent.rglob("*")):
        if path.suffix in (".py", ".cpp", ".hpp") and not path.name.startswith("."):
            digest.update(path.read_bytes())
    return f"sources-{digest.hexdigest()[:12]}"


def _poprt_version() -> str:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version("poprt")
    return str(getattr(sys.modules["poprt"], "__version__", "unknown"))
