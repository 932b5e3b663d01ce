"""Speed and memory on a Llama-7B MLP. Each ratio has both of its sides measured in this run.

python benchmarks/speed.py [memory] [compare] [emulator] [tokens] [workers] [quick]
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

# One thread on each side. This has to precede the import of numpy and torch.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import torch

from ipuverify import Case, compare
from ipuverify._budget import Tolerances
from ipuverify._engine.check import Check, limits_for
from ipuverify._layers.mlp import GATED_MLP
from ipuverify._spec.case import Row
from ipuverify._spec.placement import scatter
from ipuverify._targets import open_target
from ipuverify._targets.base import to_arrays
from ipuverify.references.mlp import gated_mlp

LLAMA_7B = {"hidden": 4096, "intermediate": 11008, "tokens": 128, "shards": 8}
LLAMA_70B = LLAMA_7B | {"hidden": 8192, "intermediate": 28672}


def check(params, partials="float32"):
    row = Row(GATED_MLP, dtype="float16", partials=partials)
    target = open_target("emulator")
    return Check(row, Case(params), target, limits_for(row, target, Tolerances.load()))


def best_seconds(*functions, repeats=5):
    """The least CPU time of each, taking turns so that all meet the same machine."""
    best = [float("inf")] * len(functions)
    for _ in range(repeats):
        for i, function in enumerate(functions):
            start = time.process_time()
            function()
            best[i] = min(best[i], time.process_time() - start)
    return best


def ratio(name, ours, theirs, target):
    return name, f"{ours / theirs:.2f}x ({ours:.2f} s / {theirs:.2f} s)", f"at most {target}x"


def measure_compare():
    case = check(LLAMA_7B)
    actual, inputs = case.execute("y")[0]["y"][0], list(case.tensors.values())

    def ours():
        assert compare(actual, gated_mlp, *inputs, shards=8, arithmetic="ipu").ok

    def plain():
        expected = gated_mlp(*(tensor.double() for tensor in inputs))
        torch.testing.assert_close(actual.double(), expected, rtol=0.1, atol=0.1)

    yield ratio("`compare` / float64 forward and `assert_close`", *best_seconds(ours, plain), 2)


def measure_emulator():
    for partials, target in (("float32", 1.5), ("float16", 4)):
        yield ratio(f"emulator, {partials} partials / float32 forward", *emulate(partials), target)


def emulate(partials):
    case = check(LLAMA_7B, partials)
    case.execute("y")
    x = to_arrays({"x": scatter(case.tensors["x"], case.operands["x"].split, case.mesh)})
    program, wide = case.target._compiled, [t.float().contiguous() for t in case.tensors.values()]
    fed = {program._feeds["x"]: x["x"]}
    return best_seconds(lambda: program._session.run(fed), lambda: gated_mlp(*wide))


def peak_bytes(params):
    assert check(params).run().status == "pass"
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_memory():
    for name, params, target in (("7B", LLAMA_7B, 3), ("70B", LLAMA_70B, 8)):
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            peak = fresh.submit(peak_bytes, params).result()
        yield f"peak memory of a whole case, {name}", f"{peak / 1e9:.2f} GB", f"at most {target} GB"


def measure_tokens():
    many, few = (check(LLAMA_7B | {"tokens": tokens}) for tokens in (1280, 128))
    assert many.tensors and few.tensors
    yield ratio("a whole case, 1,280 tokens / 128", *best_seconds(many.run, few.run, repeats=2), 10)


def run_suites(*arguments):
    """Returns the wall time, and the number of comparisons."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ipuverify", "run", "--out=run", *arguments]
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        seconds = time.perf_counter() - start
        with Path(folder, "run", "run.jsonl").open() as record:
            return seconds, sum(json.loads(line).get("comparisons", 0) for line in record)


def measure_workers():
    (one, _), (two, _) = (run_suites("--profile=nightly", "--seed=1", f"-n{n}") for n in (0, 2))
    figure = f"{one / two:.2f}x ({one:.0f} s / {two:.0f} s)"
    yield "the nightly profile, one process / `-n 2`", figure, "at least 1.6x"


def measure_quick():
    seconds, comparisons = run_suites("-n2")
    figure = f"{comparisons:,} comparisons in {seconds:.0f} s"
    yield "the quick profile, `-n 2`", figure, "2,000 in about a minute"


MEASURES = {
    # First, because a child's peak starts at its parent's.
    "memory": measure_memory,
    "compare": measure_compare,
    "emulator": measure_emulator,
    "tokens": measure_tokens,
    "workers": measure_workers,
    "quick": measure_quick,
}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= MEASURES.keys():
        sys.exit(__doc__)
    print("| Measure | Result | Target |\n|---|---|---|")
    for wanted in sorted(sys.argv[1:] or MEASURES, key=list(MEASURES).index):
        for cells in MEASURES[wanted]():
            print("|", " | ".join(cells), "|", flush=True)
