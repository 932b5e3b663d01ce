"""Whole runs, as a user starts them."""

import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Binds a free port on loopback, says which, and serves one connection.
GATEWAY = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver
socketserver.execmodel = get_execmodel("main_thread_only")
server = socketserver.bind_and_listen("127.0.0.1:0", socketserver.execmodel)
print(server.getsockname()[1], flush=True)
socketserver.startserver(server)
"""


def on_hardware(host, *words):
    out = f"--ipuverify-out={host.folder / 'run'}"
    return ["pytest", "-m", "ipu_hw", *host.sdk, out, *words]


def statuses(host):
    return Counter(case["status"] for case in host.entries("case"))


def test_a_killed_and_a_hung_worker_lose_one_case_each(host):
    selection = "(third_input and not wrong) or mended"
    limits = ["--sdk-timeout=4"]
    status, output = host.run(*on_hardware(host, "-k", selection, *limits))
    assert status == 3, output
    assert statuses(host) == {"pass": 3 * 7 - 2, "lost": 2, "fixed": 1}
    crash, hang = (case["message"] for case in host.entries("case") if case["status"] == "lost")
    assert "SIGKILL" in crash and "last words" in crash
    assert "no answer" in hang and "last words" in hang and "in hang" in hang
    assert "lost to the device" in output
    assert not host.leftovers()


@pytest.mark.parametrize(("which", "expected", "passes"), [("some", 0, 7), ("all", 5, 0)])
def test_a_refused_shape_costs_itself_and_is_listed(host, which, expected, passes):
    status, output = host.run(*on_hardware(host, "-k", f"refusals and {which}"))
    assert status == expected, output
    assert statuses(host) == +Counter({"refused": 1, "pass": passes})
    assert "poplar_exception: no group of one" in output and "hidden=1-" in output


def test_a_wrong_graph_fails_with_a_line_that_repeats_it(host):
    status, output = host.run(*on_hardware(host, "-k", "wrong"))
    assert status == 1, output
    (rerun,) = (case["rerun"] for case in host.entries("case") if case["status"] == "fail")
    assert "sdk-enable=" in rerun and "target=ipu_hw" in rerun


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_nothing_outlives_an_interrupted_run(host, number):
    def heed_interrupts():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    words = on_hardware(host, "-k", "hang")
    with host.start(*words, start_new_session=True, preexec_fn=heed_interrupts) as run:
        host.wait_until(lambda: (host.folder / "tmp/hanging").exists() or run.poll() is not None)
        assert len(host.processes()) >= 4
        os.killpg(run.pid, number)
        run.communicate()
    assert run.returncode != 0
    assert not host.leftovers()
    assert not any(end["complete"] for end in host.entries("end"))


def test_xdist_workers_share_the_ipus(host):
    """Each case takes both IPUs, and fails if another is running."""
    status, output = host.run(*on_hardware(host, "-n2", "--max-ipus=2", "-k", "sharing"))
    assert status == 0, output
    assert statuses(host) == {"pass": 4 * 7}
    assert not host.leftovers()


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_without_an_sdk_one_line_says_so_and_nothing_is_green(host, workers):
    status, output = host.run("pytest", "-m", "ipu_hw", workers, f"--sdk-python={host.python}")
    assert status == 5, output
    (line,) = (line for line in output.splitlines() if "ipu_hw" in line)
    assert "no Poplar SDK" in line and "emulator" in line
    assert "Traceback" not in output and not (host.project / "ipuverify-runs").exists()


def test_a_run_that_had_no_time_verified_nothing(host):
    words = ["-k", "gated_mlp", "--max-minutes=0.0001", "--out=../run"]
    status, output = host.run("ipuverify", "run", *words, cwd=host.folder / "tmp")
    assert status == 5, output
    assert {test["message"] for test in host.entries("test")} == {"--max-minutes ran out"}


def test_the_tutorial_passes_on_the_emulator_and_through_the_worker(host):
    example = Path(shutil.copytree(ROOT / "examples/feed_forward", host.folder / "example"))
    words = ["--target=emulator", "--target=ipu_hw", "--examples=2", "--out=../run", "."]
    status, output = host.run("ipuverify", "run", *host.sdk, *words, cwd=example)
    assert status == 0, output
    passed = [case for case in host.entries("case") if case["status"] == "pass"]
    assert len({(case["target"], case["dtype"], case["partials"]) for case in passed}) == 6
    assert all(target["emulated"] for target in host.entries("target"))


def test_the_tutorial_shows_the_files_that_are_run():
    tutorial = (ROOT / "docs/tutorial.md").read_text()
    for name in ("torch_layers.py", "ipu_layers.py", "test_feed_forward.py", "pytest.ini"):
        assert (ROOT / "examples/feed_forward" / name).read_text() in tutorial, name


def test_two_gateways_share_the_suites_and_the_controller_has_the_record(host):
    """From an empty folder, with each gateway in a folder of its own."""
    servers, specs = [], []
    for name in ("a", "b", "empty"):
        (host.folder / name).mkdir()
    for name in "ab":
        command = [sys.executable, "-c", GATEWAY]
        servers.append(subprocess.Popen(command, cwd=host.folder / name, stdout=subprocess.PIPE))
        specs.append(f"--tx=socket=127.0.0.1:{int(servers[-1].stdout.readline())}")
    words = ["--dist=load", *specs, "-v", "-k", "gated_mlp-popxl", "--examples=2", "--out=../run"]
    status, output = host.run("ipuverify", "run", *words, cwd=host.folder / "empty")
    assert status == 0, output
    assert set(re.findall(r"\[(gw\d)\].* PASSED", output)) == {"gw0", "gw1"}
    (plan,) = host.entries("plan")
    assert len({case["test"] for case in host.entries("case")}) == len(plan["tests"])
    assert not list(host.folder.glob("[ab]/**/run.jsonl"))
    for server in servers:
        server.communicate()


@pytest.mark.parametrize(
    ("words", "expected"), [(["."], 5), (["--no-such-option"], 2), (["--max-ipus", "0"], 2)]
)
def test_the_run_command_is_not_green_without_a_comparison(host, words, expected):
    status, output = host.run("ipuverify", "run", *words, cwd=host.folder / "tmp")
    assert status == expected and "Traceback" not in output, output


def test_the_doctor_tries_what_there_is_and_has_a_fix_for_the_rest(host):
    host.enable.write_text(host.enable.read_text() + "export IPUVERIFY_EMULATOR_IPUS=0")
    lines = ["[pytest]", f"ipuverify_sdk_enable = {host.enable}", "addopts = --their-own-option"]
    (host.project / "pytest.ini").write_text("\n".join(lines))
    status, output = host.run("ipuverify", "doctor", f"--sdk-python={host.python}")
    assert status == 0, output
    assert re.search(r"^ipu_hw cannot run: .*no IPU.*gc-monitor", output, re.M)
    for target in ("emulator", "torch", "ipu_model"):
        assert re.search(rf"^{target}: .*\n  \w+: .* is within its budget", output, re.M)
    assert "poprt: PopTransformer's softmax is within its budget" in output
    assert host.run("ipuverify", "doctor", "--target=ipu_hw", *host.sdk)[0] == 5


def test_a_project_that_does_not_use_the_plugin_is_left_alone(host, monkeypatch):
    """Even one that has an `ipu_hw` marker, as Graphcore's own tests do, and a real SDK."""
    (host.folder / "other").mkdir()
    (host.folder / "other/popart.py").write_text("real = True")
    (host.folder / "other/test_other.py").write_text(
        "import importlib.util, sys, pytest\n"
        "@pytest.mark.ipu_hw\n"
        "def test_it():\n"
        "    assert 'ipuverify._plugin' in sys.modules\n"
        "    assert not {'torch', 'numpy', 'onnx', 'matplotlib', 'jinja2'} & set(sys.modules)\n"
        "    assert importlib.import_module('popart').real\n"
        "    assert not any(map(importlib.util.find_spec, ['popxl', 'popxl_addons', 'poprt']))\n"
    )
    monkeypatch.setenv("IPUVERIFY_MAX_IPUS", "nonsense")
    status, output = host.run("pytest", "-m", "ipu_hw", cwd=host.folder / "other")
    assert status == 0 and "1 passed" in output, output
    assert not (host.folder / "other/ipuverify-runs").exists()
