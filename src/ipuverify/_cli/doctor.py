"""Say which targets can run here, and how to mend those that cannot.

Runs one tiny graph on each front end of each target, and one of PopTransformer's ops. A target that
is missing is an error only when --target names it.
"""

import argparse
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ipuverify._errors import Unavailable, UsageError
from ipuverify._plugin.options import add_sdk_options
from ipuverify._record.entries import CaseEntry, CaseStatus
from ipuverify._record.status import Standing, exit_status, standing_of_case
from ipuverify._spec.names import TARGETS
from ipuverify._targets import open_target

if TYPE_CHECKING:
    from ipuverify._targets.base import Target

_PROBES = {"rms_norm": "a float16 RMS norm", "softmax_v3": "PopTransformer's softmax"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", choices=TARGETS, action="append", help="default: all of them")
    add_sdk_options(parser)


def main(args: argparse.Namespace) -> int:
    names = dict.fromkeys(args.target or TARGETS)
    return exit_status([standing for name in names for standing in _examine(name, args)])


def _examine(name: str, args: argparse.Namespace) -> set[Standing]:
    lacking = {Standing.NO_VERDICT if args.target else Standing.LEFT_OUT}
    try:
        target = open_target(name, args)
    except Unavailable as error:
        print(error, flush=True)
        return lacking
    print(f"{name}: {target.introduce()}", flush=True)
    standings, said = set(), set()
    with contextlib.closing(target):
        for entry in _try_frontends(name, target):
            text = f"{entry.status}: {entry.message}".replace("\n", "\n    ")
            if entry.status == CaseStatus.PASS:
                text = f"{_PROBES[entry.op]} is within its budget"
            if (entry.frontend, text) not in said:
                said.add((entry.frontend, text))
                print(f"  {entry.frontend}: {text}", flush=True)
            standings.add(standing_of_case(entry))
    return standings - {Standing.LEFT_OUT} or lacking


def _try_frontends(name: str, target: "Target") -> Iterator[CaseEntry]:
    from ipuverify._budget import Tolerances
    from ipuverify._engine.check import Check, limits_for
    from ipuverify._record.attempt import attempt
    from ipuverify._spec.case import Case, rows_of
    from ipuverify._spec.layer import find_layer

    sizes = {"data_parallel": 1, "shards": 1, "tokens": 4, "hidden": 32}
    case = Case(sizes | {"eps": 1e-5, "stable": True})
    for layer in _PROBES:
        for row in rows_of(find_layer(layer, "ipuverify"), name):
            if row.dtype != "float16" or row.partials != "float32" or row.frontend == "deepspeed":
                continue
            limits = limits_for(row, target, Tolerances.load())
            tried = attempt(Check(row, case, target, limits), "doctor")
            if isinstance(tried.error, UsageError):
                raise tried.error
            yield tried.entry
