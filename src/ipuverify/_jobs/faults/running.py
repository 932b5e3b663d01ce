"""Shares the trials out over processes."""

import functools
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING
from unittest import mock

from ipuverify._jobs.faults.changes import catalogue
from ipuverify._jobs.faults.result import Trial

if TYPE_CHECKING:
    from ipuverify._jobs.faults.quick import QuickSuites


@functools.cache
def _suites(seed: int) -> "QuickSuites":
    # Imported here, so that a process that only hands out the work need not load torch.
    from ipuverify._jobs.faults.quick import QuickSuites
    from ipuverify._targets.emulated import EmulatorTarget

    return QuickSuites(seed, EmulatorTarget())


def _trial(name: str, seed: int) -> Trial:
    from ipuverify._jobs.faults.trial import run_trial

    return run_trial(catalogue()[name], _suites(seed))


def run_trials(names: Sequence[str], *, seed: int, jobs: int) -> Iterator[Trial]:
    """In the order of `names`."""
    run = functools.partial(_trial, seed=seed)
    if min(jobs, len(names)) == 1:
        yield from map(run, names)
        return
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    pool = ProcessPoolExecutor(min(jobs, len(names)), multiprocessing.get_context("spawn"))
    try:
        with mock.patch.dict(os.environ, one_thread):
            trials = pool.map(run, names)
        yield from trials
    finally:
        pool.shutdown(cancel_futures=True)
