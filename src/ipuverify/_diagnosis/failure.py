"""Completes the entry of a case that failed, and puts it into words."""

import base64

from ipuverify._diagnosis import failure_file
from ipuverify._diagnosis.stages import diagnose
from ipuverify._engine.check import Check
from ipuverify._engine.outcome import Outcome
from ipuverify._record.attempt import Entry


def explain(check: Check, outcome: Outcome, entry: Entry, *, save: bool = True) -> None:
    """Adds `diagnosis` to the entry and, with `save`, the file that `RecordWriter` will write.

    The target must still be open, since the graph is run again for its stages.
    """
    try:
        entry["diagnosis"] = diagnose(check, outcome).lines
    except Exception as error:  # A lost device or a broken stage must not hide the failure.
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        entry["diagnosis"] = [f"stage: not found, as the search for it raised {reason}"]
    if save:
        data = base64.b64encode(failure_file.encode(check, outcome, entry)).decode()
        entry["replay_file"] = {"name": f"{check.row.id}.safetensors", "base64": data}


def failure_text(entry: Entry) -> str:
    """What, where, by how much, against which rule, and how to see it again."""
    rerun = [f"rerun: {entry['rerun']}"] if entry.get("rerun") else []
    lines = [f"{entry['id']}: {entry['message']}", *(entry.get("diagnosis") or []), *rerun]
    return "\n  ".join(lines)
