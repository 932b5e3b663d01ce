"""Reads a folder of source code, to send it to another host."""

import os
from pathlib import Path

from ipuverify._errors import UsageError
from ipuverify._options import RUNS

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


def _is_source_folder(path: Path) -> bool:
    if path.name.startswith(".") or path.name in ("__pycache__", RUNS):
        return False
    if path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve()):
        return False
    return not any(
        os.path.exists(path / name) for name in ("pyvenv.cfg", "conda-meta", "run.jsonl")
    )
