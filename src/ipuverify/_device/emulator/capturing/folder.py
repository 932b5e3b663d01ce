"""A capture's files.

`capture.json` holds the format's version and the limit. Each process that runs a session adds a
part: `index-N.jsonl`, a line of JSON for each run and tensor, and `arrays-N.bin`, raw arrays.
"""

from __future__ import annotations

import json
import math
import os
from pathlib import Path

import numpy as np

from ipuverify._errors import UsageError

VERSION = 1
DEFAULT_GIGABYTES = 8.0  # the float16 weights of 3 billion parameters, and their activations
_HEADER = "capture.json"


def index_file(folder: Path, part: int) -> Path:
    return folder / f"index-{part}.jsonl"


def arrays_file(folder: Path, part: int) -> Path:
    return folder / f"arrays-{part}.bin"


def part_files(folder: Path) -> list[Path]:
    return [*folder.glob("index-*.jsonl"), *folder.glob("arrays-*.bin")]


def stored_dtype(dtype: str) -> np.dtype:
    """float16 holds every value of both 8-bit formats."""
    return np.dtype("float16" if dtype.startswith("float8") else dtype).newbyteorder("<")


def create(path: str | os.PathLike[str], max_gigabytes: float) -> Path:
    """Make an empty capture. It replaces an earlier one, and nothing else."""
    if not 0 < max_gigabytes < math.inf:
        raise UsageError(f"a capture's limit must be above 0 gigabytes, not {max_gigabytes}")
    folder = Path(path).expanduser().absolute()
    header = {"ipuverify_capture": VERSION, "max_bytes": int(max_gigabytes * 1e9)}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and _header(folder) is None:
            raise UsageError(f"{path} holds other files: capture into a new or empty folder")
        for file in part_files(folder):
            file.unlink()
        (folder / _HEADER).write_text(json.dumps(header))
    except OSError as error:
        raise UsageError(f"cannot capture into {path}: {error.strerror}") from None
    return folder


def _header(folder: Path) -> dict[str, int] | None:
    try:
        header = json.loads((folder / _HEADER).read_bytes())
    except (OSError, ValueError):
        return None
    return header if isinstance(header, dict) and "ipuverify_capture" in header else None


def checked_header(folder: Path) -> dict[str, int]:
    header = _header(folder)
    if header is None:
        raise UsageError(f"{folder} is not a capture: make one with `ipuverify emulate --capture`")
    if header["ipuverify_capture"] != VERSION:
        raise UsageError(
            f"{folder} is a capture of format {header['ipuverify_capture']}, and this version of "
            f"ipuverify reads format {VERSION}"
        )
    return header
