"""Inject each fault of the catalogue, and show whether the quick suites catch it.

Correct variants, such as other orders of a sum, must pass the same suites. The usual tolerances
are scored on the same results. The status is 1 after a miss or a false alarm.
"""

import argparse
import os
import sys

from ipuverify._errors import ExitStatus, UsageError
from ipuverify._record.status import Standing, exit_status
from ipuverify._targets.options import whole_number

# Each process loads torch, and the whole catalogue is too little work for more of them.
_MOST_JOBS = 8


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="only those whose names contain one of these")
    add("--seed", type=whole_number(0), default=0, metavar="N", help="of the suites (default: 0)")
    add("--jobs", type=whole_number(1), metavar="N", help="processes (default: one for each core)")
    add("--list", action="store_true", help="describe them, and run nothing")
    add("--verbose", action="store_true", help="also print how each fault's failure reads")


def main(args: argparse.Namespace) -> int:
    from ipuverify._jobs.faults.changes import catalogue
    from ipuverify._jobs.faults.running import run_trials
    from ipuverify._jobs.faults.table import detection_table

    changes, wanted = catalogue(), [name.lower().replace("-", "_") for name in args.names]
    for part in wanted:
        if not any(part in name for name in changes):
            raise UsageError(f"no fault or variant has {part!r} in its name; see --list")
    chosen = [c for name, c in changes.items() if any(part in name for part in wanted or [""])]
    if args.list:
        for change in chosen:
            print(f"{change.name} ({'correct' if change.correct else 'fault'}): {change.summary}")
        return ExitStatus.VERIFIED
    # Variants run every case, so they start first and the faults fill the gaps.
    names = [change.name for change in sorted(chosen, key=lambda change: not change.correct)]
    jobs = args.jobs or min(_cores(), _MOST_JOBS)
    print(f"The quick suites with seed {args.seed}, on the CPU emulator\n", flush=True)
    trials = []
    for trial in run_trials(names, seed=args.seed, jobs=jobs):
        trials.append(trial)
        if sys.stderr.isatty():
            progress = f"[{len(trials)}/{len(names)}] {trial.name}" * (len(trials) < len(names))
            print(f"\r\033[K{progress}", end="", file=sys.stderr, flush=True)
        if args.verbose and trial.ok and trial.case:
            print(f"{trial.name}\n{trial.case}: {trial.message}\n", flush=True)
    print(*detection_table(trials), sep="\n")
    return exit_status(Standing.VERIFIED if trial.ok else Standing.FAILED for trial in trials)


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
