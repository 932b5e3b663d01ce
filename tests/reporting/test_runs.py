"""Real pytest runs of a small layer: their records, repeats and waivers."""

import json
import os
import subprocess
import sys

import pytest

TESTS = """
import os, signal
import pytest
from hypothesis import given
from ipuverify.strategies import cases, sizes

@pytest.mark.layer("rms_norm")
@pytest.mark.rows(frontend="popxl")
@given(case=cases(tokens=sizes(8), hidden=sizes(64), eps=1e-5))
def test_norm(verify, case):
    if os.environ.get("DIE_IN") == verify.row.dtype:
        os.kill(os.getpid(), signal.SIGKILL)
    verify(case)
"""
TIGHT = '[[row]]\nop = "rms_norm"\ndtype = "float16"\nrtol = 1e-9\natol = 1e-9\nreason = "tight"\n'


def run(folder, out, *options, **environment):
    (folder / "test_layer.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-q", f"--ipuverify-out={out}", *options]
    environment = {**os.environ, "IPUVERIFY_REPORTS": "text", **environment}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def cases_of(folder):
    entries = map(json.loads, (folder / "run.jsonl").read_text().splitlines())
    return sorted((e["id"], e["figures"]["rms"]) for e in entries if e["type"] == "case")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    result = run(folder, "first", "--ipuverify-seed=7", "--ipuverify-examples=12")
    assert result.returncode == 0, result.stdout
    assert "% inconclusive" in result.stdout
    return folder / "first"


def test_like_repeats_the_cases_of_a_run_under_xdist_too(first):
    result = run(first.parent, "again", "--ipuverify-like=first", "-n2")
    assert result.returncode == 0, result.stdout
    assert cases_of(first.parent / "again") == cases_of(first)
    assert ": 2 same" in result.stdout


def test_like_ends_with_status_1_on_a_regression(first, tmp_path, entries, ipuverify):
    earlier = entries(first)
    for entry in earlier:
        if entry["type"] == "case" and entry["dtype"] == "float16" and entry["figures"]["rms"]:
            entry["figures"]["rms"] /= 1.25
    (tmp_path / "run.jsonl").write_text("".join(f"{json.dumps(entry)}\n" for entry in earlier))
    result = run(tmp_path, "again", "--ipuverify-like=run.jsonl")
    assert result.returncode == 1
    assert "worse: rms_norm-popxl-float16-emulator" in result.stdout
    assert ipuverify("accept", tmp_path / "again").status == 0


def test_a_killed_run_leaves_what_it_had_finished(tmp_path, ipuverify, no_plots):
    assert run(tmp_path, "killed", "--ipuverify-examples=3", DIE_IN="float16").returncode < 0
    result = ipuverify("report", "killed")
    assert result.status == 1
    assert "1 of 2 tests did not finish" in result.out
    assert len(cases_of(tmp_path / "killed")) == 3


def test_a_waived_failure_runs_and_is_shown(tmp_path):
    (tmp_path / "tight.toml").write_text(TIGHT)
    waiver = '[[waiver]]\ncase = "*-{}-*"\nreason = "ticket 12"\nexpires = 2999-01-01\n'
    (tmp_path / "waivers.toml").write_text(waiver.format("float16") + waiver.format("float32"))
    files = ("--ipuverify-tolerances=tight.toml", "--ipuverify-waivers=waivers.toml")
    result = run(tmp_path, "waived", "--ipuverify-examples=8", *files)
    assert result.returncode == 0, result.stdout
    assert "the waiver for '*-float32-*' is stale" in result.stdout
    assert "ticket 12" in (tmp_path / "waived/summary.md").read_text()
