"""The SDK's executable cache, with a folder for each program.

PopART knows an executable by the text of its ops. That text has no constant's value, only six
decimals of an attribute, and under popxl no session option. In one folder, graphs that differ in
an epsilon, an fp8 scale or stochastic rounding would all run the first one's executable.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

_VARIABLES = ("POPXL_CACHE_DIR", "POPART_CACHE_DIR")
_MOST_BYTES = 10 << 30


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ipuverify")


class Cache:
    """`version` names the SDK and addons. The SDK never evicts, so our own folder is trimmed."""

    def __init__(self, version: str) -> None:
        ours = cache_home() / "executables"
        root = next(filter(None, map(os.environ.get, _VARIABLES)), ours)
        self._folder = Path(root, re.sub(r"[^\w.+-]+", "_", version)).absolute()
        with contextlib.suppress(OSError):
            trim(ours, _MOST_BYTES)

    def select(self, key: str | None) -> None:
        """For the next sessions. None is cached without a key or a writable folder."""
        for variable in _VARIABLES:
            os.environ.pop(variable, None)
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
        if key is not None and os.access(self._folder, os.W_OK):
            os.environ.update(dict.fromkeys(_VARIABLES, str(self._folder / key)))


def trim(cache: Path, most_bytes: int) -> None:
    """Deletes the executables that were used longest ago."""
    files = [(path.stat(), path) for path in cache.glob("*/*/*.popef")]
    for stat, path in sorted(files, key=lambda file: -max(file[0].st_atime, file[0].st_mtime)):
        most_bytes -= stat.st_size
        if most_bytes < 0:
            path.unlink()
            with contextlib.suppress(OSError):
                path.parent.rmdir()
