"""Writes `run.jsonl`: one JSON object a line, each on disk as soon as it is known."""

import base64
import itertools
import json
import os
import platform
import secrets
import shlex
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from ipuverify._errors import ExitStatus, UsageError, require_choice
from ipuverify._record.files import file_name
from ipuverify._record.reader import FORMAT, RECORD, Entry
from ipuverify._record.run import Run
from ipuverify._record.waivers import Waivers
from ipuverify._report.baseline import Baseline, baselines_folder
from ipuverify._report.publish import publish
from ipuverify._report.report import Report
from ipuverify._report.tally import Tally
from ipuverify._words import count

_PACKAGES = ("ipuverify", "torch", "numpy", "hypothesis", "onnxruntime", "deepspeed")
_MOST_REPLAYS = 10


class RecordWriter:
    """Keeps a run's record, and leaves its reports beside it.

    Args:
        folder: must hold no record yet.
        waivers: those of the run, so that stale ones draw a warning.
        reports: "all", "text" (no page) or "none". By default, as IPUVERIFY_REPORTS says, or all.
        like: the run that this one repeats, and is compared with in place of the baseline.
        start: goes into the first line, beside the format, the time and the environment.
    """

    def __init__(
        self,
        folder: Path,
        *,
        waivers: Waivers | None = None,
        reports: str | None = None,
        like: Path | None = None,
        **start: Any,
    ) -> None:
        self.folder, self.run = folder, Run()
        self.tally = Tally(self.run)
        self._waivers, self._like = waivers or Waivers(), like
        self._reports = reports or os.environ.get("IPUVERIFY_REPORTS") or "all"
        require_choice("IPUVERIFY_REPORTS", self._reports, ("all", "text", "none"))
        self._report = Report(self.run, partial=bool(start.get("selection")))
        self._said: dict[str, dict[Any, Entry]] = {"target": {}, "row": {}}
        self._published: list[str] = []
        marker = {"type": "start", "format": FORMAT, "run": secrets.token_hex(8), "time": _now()}
        start |= {"like": str(like)} if like else {}
        start = marker | start | {"environment": _environment()}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = (folder / RECORD).open("xb")
        except OSError as error:
            if (folder / RECORD).exists():
                raise UsageError(f"{folder} already holds a run; choose another folder") from None
            raise UsageError(f"cannot write a run to {folder}: {error.strerror}") from None
        self.add(start)

    def add(self, *entries: Entry) -> None:
        for entry in entries:
            if entry["type"] in self._said and self._repeats(entry):
                continue
            if entry["type"] == "case":
                versions = self._said["target"].get(entry["target"], {}).get("versions", {})
                self._waivers.observe(entry, versions.get("sdk"))
                entry = self._without_replay_file(entry)
            try:
                line = json.dumps(entry, separators=(",", ":"), allow_nan=False)
            except ValueError:  # JSON has no NaN or infinity.
                entry = json.loads(json.dumps(entry), parse_constant=lambda name: None)
                line = json.dumps(entry, separators=(",", ":"))
            self._file.write(line.encode() + b"\n")
            self.run.add(entry, self.folder)
        self._file.flush()

    def _repeats(self, entry: Entry) -> bool:
        """A target or row entry holds until the next one for the same target or row."""
        if entry["type"] == "target":
            key = entry["target"]
        else:
            key = tuple(entry[name] for name in ("op", "frontend", "dtype", "partials", "target"))
        said = self._said[entry["type"]]
        if said.get(key) == entry:
            return True
        said[key] = entry
        if entry["type"] == "target":
            self._said["row"].clear()
        return False

    def _without_replay_file(self, entry: Entry) -> Entry:
        if not entry.get("replay_file"):
            return entry
        entry = dict(entry)
        saved, folder = entry.pop("replay_file"), self.folder / "failures"
        name = Path(file_name(saved["name"]))
        paths = (
            folder / f"{name.stem}{f'-{n}' * (n > 1)}{name.suffix}" for n in itertools.count(1)
        )
        path = next(path for path in paths if not path.exists())
        try:
            folder.mkdir(exist_ok=True)
            path.write_bytes(base64.b64decode(saved["base64"]))
        except OSError as error:
            self.warn(f"cannot write {path}: {error.strerror}")
            return entry
        return entry | {"replay": f"failures/{path.name}"}

    def warn(self, *messages: str) -> None:
        self.add(*({"type": "warning", "message": message} for message in messages))

    def finish(self, status: int, *, complete: bool = True) -> int:
        """Ends the record, leaves the reports, and returns the exit status.

        That is `status`, unless a run that repeats another has regressed against it. A run that
        was stopped before its last test is not `complete`.
        """
        if cut := self.run.out_of_time:
            self.warn(f"--max-minutes ran out, which cut short or left out {count(cut, 'test')}")
        whole = complete and not (self._report.partial or self.run.model or cut)
        self.warn(*self._waivers.stale(whole=whole))
        totals = self.run.totals() | {"finished": complete, "bytes": self._file.tell()}
        end = {"time": _now(), "status": int(status), "complete": complete, "totals": totals}
        self.add({"type": "end", **end})
        self._file.close()
        # The record is safe by now, and no trouble with the reports changes the run's status.
        try:
            self._report.baseline = (
                Baseline.read(self._like)
                if self._like
                else Baseline.accepted(baselines_folder(), self.run)
            )
        except UsageError as error:
            self.run.warnings.append(f"not compared with the baseline: {error}")
        if self._reports != "none":
            try:
                path = publish(self._report, self.folder, page=self._reports == "all")
                self._published = [f"report: {path}"]
            except UsageError as error:
                self.run.warnings.append(str(error))
        regressed = self._like and self._report.regressions
        return ExitStatus.MISMATCH if regressed and not status else status

    def summary(self, *, table: bool = True) -> list[str]:
        report = self._report
        replays = [entry["replay"] for entry in report.failures if entry.get("replay")]
        return [
            *(self.tally.table() if table else []),
            *(f"{machine.name}: {report.describe(machine)}" for machine in self.run.machines),
            *self.tally.totals(),
            *report.lines(most=5),
            *(f"warning: {message}" for message in self.run.warnings),
            *(f"ipuverify replay {shlex.quote(path)}" for path in replays[:_MOST_REPLAYS]),
            *[f"more in {self.folder / 'failures'}"] * (len(replays) > _MOST_REPLAYS),
            *self._published,
            f"record: {self.folder / RECORD}",
        ]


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
