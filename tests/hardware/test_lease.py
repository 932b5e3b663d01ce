"""Each process stands for one of xdist's workers."""

import subprocess
import sys

# Makes a file for each IPU that it holds, and counts those of all workers.
WORKER = """
import os, pathlib, random, sys, time
from ipuverify._targets.lease import Lease
lease, folder = Lease("run"), pathlib.Path(os.environ["TMPDIR"])
for count in random.Random(sys.argv[1]).choices([1, 2, 4], k=15):
    assert lease.take(count, 4, in_time=lambda: True)
    claims = [folder / f"claim-{os.getpid()}-{index}" for index in range(count)]
    for claim in claims:
        claim.touch()
    time.sleep(0.005)
    assert len(list(folder.glob("claim-*"))) <= 4
    for claim in claims:
        claim.unlink()
os._exit(0)  # With its last lease still held.
"""


def test_workers_never_hold_more_ipus_than_there_are_and_all_finish(host):
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, str(seed)]) for seed in range(4)]
    assert [worker.wait() for worker in workers] == [0] * 4
