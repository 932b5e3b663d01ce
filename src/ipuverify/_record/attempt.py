"""Runs a check, and turns whatever happens into entries of the record."""

import time
from typing import Any

from ipuverify._budget import Limits
from ipuverify._engine.check import Check
from ipuverify._engine.outcome import Outcome
from ipuverify._errors import DeviceError, Unsupported
from ipuverify._spec.case import Row
from ipuverify._targets.base import Target

Entry = dict[str, Any]


def context(row: Row, target: Target, limits: Limits) -> list[Entry]:
    """What a record says once for all cases of a row: what ran, and under which limits."""
    return [
        {"type": "target", "target": row.target, **target.describe()},
        {"type": "row", **row.as_dict(), "limits": limits.as_dict()},
    ]


def describe(check: Check, test: str) -> Entry:
    """The part of a case's entry that is known before it runs."""
    params = check.case.params
    return {
        "type": "case",
        "test": test,
        "id": check.row.case_id(check.case),
        **check.row.as_dict(),
        **check.case.as_dict(),
        "replicas": check.replicas,
        "stride": params.get("stride", 1),
        "group_size": params.get("group_size", params.get("shards", 1)),
        "shard_over": params.get("shard_over"),
    }


def attempt(check: Check, test: str) -> tuple[Entry, Outcome | None]:
    """There is no outcome when the target skipped or lost the case."""
    entry, start = describe(check, test), time.perf_counter()
    try:
        outcome = check.run()
    except Unsupported as error:
        return entry | {"status": "skipped", "message": str(error)}, None
    except DeviceError as error:
        return entry | {"status": "lost", "message": str(error)}, None
    entry |= {
        "status": outcome.status,
        "comparisons": len(outcome.comparisons),
        "figures": outcome.figures(),
        "seconds": round(time.perf_counter() - start, 4),
    }
    if check.row.layer.notes is not None:
        entry["notes"] = dict(check.call(check.row.layer.notes, check.tensors))
    if outcome.status != "pass":
        entry["message"] = str(outcome)
    return entry, outcome
