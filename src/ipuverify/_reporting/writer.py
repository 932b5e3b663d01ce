"""Writes `run.jsonl`: one JSON object a line, each on disk as soon as it is known."""

import json
import platform
import secrets
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from ipuverify._errors import UsageError
from ipuverify._reporting.tally import Tally

FORMAT = 1
RECORD = "run.jsonl"
_PACKAGES = ("ipuverify", "torch", "numpy", "hypothesis", "onnxruntime", "deepspeed")


class RecordWriter:
    """`start` goes into the first line, beside the format, the time and the environment."""

    def __init__(self, folder: Path, **start: Any) -> None:
        self.folder, self.tally = folder, Tally()
        self._said: set[str] = set()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = (folder / RECORD).open("x", encoding="utf-8")
        except OSError as error:
            if (folder / RECORD).exists():
                raise UsageError(f"{folder} already holds a run; choose another folder") from None
            raise UsageError(f"cannot write a run to {folder}: {error.strerror}") from None
        marker = {"type": "start", "format": FORMAT, "run": secrets.token_hex(8), "time": _now()}
        self.add(marker | start | {"environment": _environment()})

    def add(self, *entries: dict[str, Any]) -> None:
        for entry in entries:
            line = json.dumps(entry, separators=(",", ":"))
            if entry["type"] in ("target", "row"):
                if line in self._said:
                    continue
                self._said.add(line)
            self._file.write(line + "\n")
            self.tally.add(entry)
        self._file.flush()

    def finish(self, status: int, *, complete: bool = True) -> None:
        """A run that was stopped before its last test is not `complete`."""
        self.add({"type": "end", "time": _now(), "status": status, "complete": complete})
        self._file.close()

    def summary(self, *, table: bool = True) -> list[str]:
        lines = self.tally.lines() if table else self.tally.totals()
        return [*lines, f"record: {self.folder / RECORD}"]


def new_folder(runs: Path) -> Path:
    return runs / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def _environment() -> dict[str, str | None]:
    environment = {
        "host": platform.node(),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "commit": _commit(),
    }
    for name in _PACKAGES:
        environment[name] = next((d.version for d in metadata.distributions(name=name)), None)
    return environment


def _commit() -> str | None:
    """The commit of the project that the run was started in."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None
