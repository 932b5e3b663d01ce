"""Say which targets can run here, and how to mend those that cannot.

Runs one tiny graph on each front end of each target, and one of PopTransformer's ops. A target that
is missing is an error only when --target names it.
"""

import argparse
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ipuverify._errors import ExitStatus, Unavailable, UsageError
from ipuverify._plugin.options import add_sdk_options
from ipuverify._targets import TARGETS, open_target

if TYPE_CHECKING:
    from ipuverify._targets.base import Target

_STATUSES = {
    "pass": ExitStatus.VERIFIED,
    "skipped": ExitStatus.NOTHING_COMPARED,
    "lost": ExitStatus.DEVICE,
}
_PROBES = {"rms_norm": "a float16 RMS norm", "softmax_v3": "PopTransformer's softmax"}
_GRAVITY = (
    ExitStatus.VERIFIED,
    ExitStatus.NOTHING_COMPARED,
    ExitStatus.DEVICE,
    ExitStatus.MISMATCH,
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", choices=TARGETS, action="append", help="default: all of them")
    add_sdk_options(parser)


def main(args: argparse.Namespace) -> int:
    statuses = [_examine(name, args) for name in dict.fromkeys(args.target or TARGETS)]
    if not args.target:
        statuses = [status for status in statuses if status != ExitStatus.NOTHING_COMPARED]
    return max(statuses, key=_GRAVITY.index, default=ExitStatus.NOTHING_COMPARED)


def _examine(name: str, args: argparse.Namespace) -> ExitStatus:
    try:
        target = open_target(name, args)
    except Unavailable as error:
        print(error, flush=True)
        return ExitStatus.NOTHING_COMPARED
    print(f"{name}: {target.introduce()}", flush=True)
    statuses = []
    with contextlib.closing(target):
        for frontend, status, text in dict.fromkeys(_try_frontends(name, target)):
            print(f"  {frontend}: {text}", flush=True)
            statuses.append(_STATUSES.get(status, ExitStatus.MISMATCH))
    ran = [status for status in statuses if status != ExitStatus.NOTHING_COMPARED]
    return max(ran, key=_GRAVITY.index, default=ExitStatus.NOTHING_COMPARED)


def _try_frontends(name: str, target: "Target") -> Iterator[tuple[str, str, str]]:
    from ipuverify._budget import Tolerances
    from ipuverify._engine.check import Check
    from ipuverify._record.attempt import attempt
    from ipuverify._spec.case import Case, rows_of
    from ipuverify._spec.layer import find_layer

    sizes = {"data_parallel": 1, "shards": 1, "tokens": 4, "hidden": 32}
    case = Case(sizes | {"eps": 1e-5, "stable": True})
    for layer, what in _PROBES.items():
        for row in rows_of(find_layer(layer, "ipuverify"), name):
            if row.dtype != "float16" or row.partials != "float32" or row.frontend == "deepspeed":
                continue
            check = Check(row, case, target, row.limits(Tolerances.load(None)))
            try:
                entry, _ = attempt(check, "doctor")
            except UsageError:
                raise
            except Exception as error:
                entry = {"status": "error", "message": str(error)}
            text = f"{entry['status']}: {entry.get('message')}".replace("\n", "\n    ")
            passed = f"{what} is within its budget"
            yield row.frontend, entry["status"], passed if entry["status"] == "pass" else text
