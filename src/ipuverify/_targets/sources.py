"""Reads a folder of source code, to send it to another host or to tell when it has changed."""

import os
import re
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

import ipuverify
from ipuverify._device.worker.program import Program
from ipuverify._errors import UsageError
from ipuverify._spec.names import RUNS

# Larger files are checkpoints and data sets, which builders do not import.
LARGEST_FILE, LARGEST_FOLDER = 8 << 20, 256 << 20


def read_sources(root: str) -> dict[str, bytes]:
    """Leaves out hidden files, large ones, bytecode, virtual environments and runs."""
    paths: list[Path] = []
    size = 0
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if _is_source_folder(Path(folder, name))]
        for path in (Path(folder, name) for name in names if not name.startswith(".")):
            if path.is_file() and path.stat().st_size <= LARGEST_FILE:
                paths.append(path)
                size += max(path.stat().st_size, 4096)
        if size > LARGEST_FOLDER:
            raise UsageError(
                f"--sdk-source {root} holds over {LARGEST_FOLDER >> 20} MB; name its source folders"
            )
    try:
        return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None


class CacheKeys:
    """Names a program's executable by all that went into it: its parameters and its sources."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = folders
        self._digests: dict[str, str] = {}

    def key(self, program: Program) -> str | None:
        """None where the sources are not known, so that a change to them could not be seen."""
        package = re.split("[.:]", program.builder)[0]
        folders = [os.path.dirname(ipuverify.__file__)]
        if package != "ipuverify":
            places = [Path(folder, package) for folder in self._folders]
            if not any(place.is_dir() or place.with_suffix(".py").is_file() for place in places):
                return None
            folders += self._folders
        try:
            return _digest([program, *map(self._digest_of, folders)])
        except UsageError:
            return None

    def _digest_of(self, folder: str) -> str:
        if folder not in self._digests:
            files = sorted(read_sources(folder).items())
            self._digests[folder] = _digest([(name, sha256(data).digest()) for name, data in files])
        return self._digests[folder]


def _digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:32]


def _is_source_folder(path: Path) -> bool:
    if path.name.startswith(".") or path.name in ("__pycache__", RUNS):
        return False
    if path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve()):
        return False
    return not any(
        os.path.exists(path / name) for name in ("pyvenv.cfg", "conda-meta", "run.jsonl")
    )
