"""The emulator stands in for the SDK, behind an enable script as the real one is."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

from ipuverify._device import emulator

HERE = Path(__file__).parent
collect_ignore = ["project"]


class Host:
    """A folder to work in, with a copy of `project`, and a way to find what was started there."""

    def __init__(self, folder):
        self.folder = folder
        self.tag = uuid.uuid4().hex
        self.python = os.environ.get("IPUVERIFY_TEST_PYTHON38") or sys.executable
        self.enable = folder / "the sdk's enable.sh"
        self.enable.write_text(
            f"echo enabling\nexport PYTHONPATH={shlex.quote(emulator.SDK_FOLDER)}\n"
        )
        self.project = Path(shutil.copytree(HERE / "project", folder / "project"))
        self.sdk = [f"--sdk-python={self.python}", f"--sdk-enable={self.enable}"]

    def start(self, *words, cwd=None, **options):
        return subprocess.Popen(
            [sys.executable, "-m", *map(str, words)],
            cwd=cwd or self.project,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def run(self, *words, cwd=None):
        """Returns the status and the output."""
        with self.start(*words, cwd=cwd) as process:
            output = process.communicate()[0]
        return process.returncode, output

    def entries(self, kind, run="run"):
        lines = (self.folder / run / "run.jsonl").read_text().splitlines()
        return [entry for entry in map(json.loads, lines) if entry["type"] == kind]

    def processes(self):
        return [
            process
            for process in psutil.process_iter(["environ", "status"])
            if (process.info["environ"] or {}).get("HOST_TAG") == self.tag
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]

    def leftovers(self):
        """Processes and temporary files that outlast a generous wait."""

        def find():
            return [*self.processes(), *(self.folder / "tmp").glob("ipuverify-*")]

        self.wait_until(lambda: not find())
        return find()

    @staticmethod
    def wait_until(condition):
        deadline = time.monotonic() + 120
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.05)


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host(tmp_path)
    for name in list(os.environ):
        if name.startswith(("IPUVERIFY_", "PYTEST_", "PYTHONPATH")):
            monkeypatch.delenv(name)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("HOST_TAG", host.tag)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("IPUVERIFY_REPORTS", "none")
    # Rewriting the asserts of installed plugins would take a third of each run.
    monkeypatch.setenv("PYTEST_ADDOPTS", "--assert=plain")
    yield host
    for process in host.processes():
        process.kill()
