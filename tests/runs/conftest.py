"""A user's project in a folder of its own, and ways to run it in this process."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from ipuverify._cli import main
from ipuverify._spec import layer

collect_ignore = ["project"]

ROWS = """
import numpy as np, pytest, toy
from ipuverify import Case, Stage

@pytest.mark.layer(toy.layer())
def test_toy(verify):
    verify(Case({"width": 64}))
"""
CALLS = """
import pytest, toy, toy_graph
from ipuverify import assert_matches

def test_toy():
    assert_matches(toy_graph.run(toy.X.numpy()), toy.scale, toy.X, replica_axis=0)
"""


class Result(NamedTuple):
    status: int
    text: str


class Project:
    ROWS, CALLS = ROWS, CALLS

    def __init__(self, folder, capsys, monkeypatch):
        self.folder, self._capsys, self._monkeypatch = folder, capsys, monkeypatch

    def write(self, text, name="test_toy.py"):
        (self.folder / name).write_text(text)

    def behave(self, how):
        self._monkeypatch.setenv("TOY", how)

    def ipuverify(self, *arguments):
        return self._run(main, arguments)

    def run(self, *arguments, out="run"):
        return self.ipuverify("run", "--out", out, "test_toy.py", *arguments)

    def pytest(self, *arguments):
        return self._run(pytest.main, ("-Wignore::pytest.PytestAssertRewriteWarning", *arguments))

    def process(self, *arguments, **options):
        command = [sys.executable, "-m", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        return Result(done.returncode, done.stdout + done.stderr)

    def _run(self, function, arguments):
        try:
            status = function(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        finally:
            self.forget()
        return Result(status, "".join(self._capsys.readouterr()))

    def forget(self):
        """As a new process would have."""
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(self.folder)):
                del sys.modules[name]
        for key in [key for key in layer._defined if key[1] != "ipuverify"]:
            del layer._defined[key]

    def entries(self, kind, out="run"):
        lines = (self.folder / out / "run.jsonl").read_text().splitlines()
        return [entry for entry in map(json.loads, lines) if entry["type"] == kind]


@pytest.fixture
def project(tmp_path, capsys, monkeypatch):
    shutil.copytree(Path(__file__).with_name("project"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("IPUVERIFY_REPORTS", "text")
    monkeypatch.setattr("ipuverify._report.plots.draw", lambda report: None)
    for name in ("IPUVERIFY_BASELINES", "TOY"):
        monkeypatch.delenv(name, raising=False)
    project = Project(tmp_path, capsys, monkeypatch)
    project.write("[pytest]\nipuverify_sdk_source = .\n", "pytest.ini")
    project.write(ROWS)
    yield project
    project.forget()
