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
@given(case=cases(shards=1, tokens=sizes(8), hidden=sizes(64), eps=1e-5))
def test_norm(verify, case):
    if os.environ.get("DIE_IN") == verify.row.dtype:
        os.kill(os.getpid(), signal.SIGKILL)
    verify(case)
"""
ROUNDS_MORE = """
import os
import pytest
from hypothesis import given
from ipuverify.strategies import cases, sizes

@pytest.mark.layer("gated_mlp")
@pytest.mark.rows(frontend="popxl", partials="float32")
@given(case=cases(
    shards=2, tokens=8, hidden=sizes(64), intermediate=32, distributions=["normal", "outliers"]
))
def test_mlp(verify, case):
    verify(case)

@pytest.fixture(autouse=True)
def change(verify, monkeypatch):
    from ipuverify._device.graphs import mlp
    if os.path.exists("changed") and verify.row.dtype == "float32":
        add_up = mlp.fan_in
        monkeypatch.setattr(mlp, "fan_in", lambda x, group: add_up(x * 5 - x * 4, group))
"""
TIGHT = '[[row]]\nop = "rms_norm"\ndtype = "float16"\nrtol = 1e-9\natol = 1e-9\nreason = "tight"\n'


@pytest.fixture
def run(tmp_path, ipuverify, monkeypatch):
    """In this process, which has paid for importing torch already."""
    (tmp_path / "test_layer.py").write_text(TESTS)
    monkeypatch.setenv("IPUVERIFY_REPORTS", "text")

    def run(out, *options):
        result = ipuverify("run", "--out", out, "test_layer.py", *options)
        sys.modules.pop("test_layer", None)
        return result

    return run


def cases_of(folder):
    entries = map(json.loads, (folder / "run.jsonl").read_text().splitlines())
    return sorted((e["id"], e["figures"]["rms"]) for e in entries if e["type"] == "case")


def test_like_repeats_the_cases_of_a_run_under_xdist_too(run, tmp_path):
    assert run("first", "--seed=7", "--examples=12").status == 0
    status, told, _ = run("again", "--like=first", "-n2")
    assert status == 0, told
    assert cases_of(tmp_path / "again") == cases_of(tmp_path / "first")
    assert ": 2 same" in told


def test_a_graph_that_rounds_more_is_flagged_in_its_row_though_it_passes(run, ipuverify, tmp_path):
    (tmp_path / "test_layer.py").write_text(ROUNDS_MORE)
    assert run("first").status == 0
    (tmp_path / "changed").touch()
    status, told, _ = run("again", "--like=first")
    assert status == 1
    assert "60 passed, 0 failed" in told
    assert "1 worse, 1 same" in told
    assert "worse: gated_mlp-popxl-float32-emulator" in told
    assert ipuverify("accept", "again").status == 0


def test_a_killed_run_leaves_what_it_had_finished(run, tmp_path, ipuverify, no_plots):
    command = [sys.executable, "-m", "ipuverify", "run", "--out=killed", "--examples=3", "."]
    killed = subprocess.run(command, env={**os.environ, "DIE_IN": "float16"}, capture_output=True)
    assert killed.returncode < 0
    result = ipuverify("report", "killed")
    assert result.status == 1
    assert "1 of 2 tests did not finish" in result.out
    assert len(cases_of(tmp_path / "killed")) == 3


def test_a_waived_failure_runs_and_is_shown(run, tmp_path):
    (tmp_path / "tight.toml").write_text(TIGHT)
    waiver = '[[waiver]]\ncase = "*-{}-*"\nreason = "ticket 12"\nexpires = 2999-01-01\n'
    (tmp_path / "waivers.toml").write_text(waiver.format("float16") + waiver.format("float32"))
    options = ("--examples=8", "--tolerances=tight.toml")
    assert run("failed", *options).status == 1
    status, told, _ = run("waived", *options, "--waivers=waivers.toml")
    assert status == 0, told
    assert "the waiver for '*-float32-*' is stale" in told
    assert "ticket 12" in (tmp_path / "waived/summary.md").read_text()
