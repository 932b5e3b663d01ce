"""A team's own tests, whose calls of `assert_matches` are recorded."""

import subprocess

import pytest

ROW = "test_toy-own-float16-emulator"
ON_THE_HOST = """
import numpy as np
from ipuverify_save import save

x, w = np.linspace(1, 2, 64).reshape(8, 8), np.linspace(-1, 2, 32).reshape(4, 8)
x, w = x.astype(np.float16), w.astype(np.float16)
y = (x.astype(np.float32) @ w.T.astype(np.float32)).astype(np.float16)
save("linear", np.stack([y, y]), x, weights={"weight": w}, replica_axis=0, dtype="float16")
save("product", y * np.float16(1.01), x, weights={"weight": w})
"""
REFERENCES = """
import torch

linear = torch.nn.Linear(8, 4, bias=False)

def product(x, weights):
    return x @ weights["weight"].T
"""


@pytest.fixture
def calls(project):
    project.write(project.CALLS)
    return project


def test_a_call_is_a_case_of_its_tests_row_and_has_a_baseline(calls):
    assert calls.run("--emulate").status == 0
    (case,) = calls.entries("case")
    assert (case["op"], case["target"], case["replicas"]) == ("test_toy", "emulator", 2)
    assert calls.entries("target")[0]["emulated"]
    assert calls.ipuverify("accept", "run").status == 0
    assert ": 1 same" in calls.run("--emulate", out="again").text
    calls.behave("wrong")
    assert f"newly failing: {ROW}" in calls.run("--emulate", out="wrong").text


def test_pytest_records_with_one_setting_and_under_xdist(calls):
    calls.write(calls.CALLS.replace("=0", "=0, op='scale'"))
    words = "-o", "ipuverify_record=true", "--ipuverify-emulate", "--ipuverify-out=run", "-n1"
    assert calls.pytest(*words).status == 0
    assert [case["op"] for case in calls.entries("case")] == ["scale"]


def test_a_record_claims_no_device_that_it_cannot_know_of(calls):
    on_torch = "\ndef test_torch(): assert_matches(toy.X * 0.3, toy.scale, toy.X, target='ipu_hw')"
    calls.write(calls.CALLS + on_torch)
    assert calls.run("--emulate").status == 0
    assert [case["target"] for case in calls.entries("case")] == ["emulator", "unknown"]
    assert "ipu_hw" not in (calls.folder / "run/summary.md").read_text()


def test_the_emulator_is_known_to_have_run_in_a_shared_fixture(calls):
    calls.write(
        "import pytest, toy, toy_graph, ipuverify\n"
        "@pytest.fixture(scope='module')\n"
        "def y(): return toy_graph.run(toy.X.numpy())\n"
        "@pytest.mark.parametrize('replica', [0, 1])\n"
        "def test_it(y, replica): ipuverify.assert_matches(y[replica], toy.scale, toy.X)\n"
    )
    calls.run("--emulate")
    assert [case["target"] for case in calls.entries("case")] == ["emulator"] * 2


def test_the_runs_waivers_and_tolerances_apply(calls):
    calls.write(calls.CALLS + calls.CALLS.replace("test_toy", "test_other"))
    calls.write('[[row]]\nop = "test_toy"\nrtol = 1e-9\nreason = "tight"', "tight.toml")
    calls.write(f'[[waiver]]\ncase = "{ROW}*"\nreason = "t12"\nexpires = 2999-01-01', "w.toml")
    assert calls.run("--emulate", "--tolerances=tight.toml", out="tight").status == 1
    status, told = calls.run("--emulate", "--tolerances=tight.toml", "--waivers=w.toml")
    assert (status, "1 passed, 1 xfailed" in told, f"waived: {ROW}" in told) == (0, True, True)


def test_a_failure_that_its_test_expects_fails_nothing(calls):
    calls.write(
        f"{calls.CALLS}\ndef test_it():\n"
        "    with pytest.raises(AssertionError): assert_matches(toy.X, toy.scale, toy.X)\n"
    )
    status, told = calls.run("--emulate")
    assert (status, "waived: test_it-own-float16-unknown: 1 known" in told) == (0, True)


def test_what_python_38_saved_is_judged_and_recorded(project, python38):
    project.write(project.ipuverify("judge", "--saver").text, "ipuverify_save.py")
    project.write(REFERENCES, "references.py")
    subprocess.run([python38, "-c", ON_THE_HOST], check=True, env={})
    status, told = project.ipuverify(
        "judge", "ipuverify-saved", "--reference=references", "--out=run"
    )
    found = [(case["op"], case["status"], case["target"]) for case in project.entries("case")]
    assert (status, found) == (
        1,
        [("linear", "pass", "unknown"), ("product", "fail", "unknown")],
    ), told


def test_a_file_that_was_not_saved_so_gets_one_line(project):
    project.write("{}", "a.safetensors")
    status, told = project.ipuverify("judge", ".", "--reference=toy")
    assert (status, told.count("\n"), "a.safetensors is damaged" in told) == (2, 1, True)


@pytest.mark.parametrize(("how", "status", "found"), [("right", 0, "pass"), ("wrong", 1, "fail")])
def test_a_call_of_locate_is_a_case_whatever_its_test_makes_of_it(project, how, status, found):
    project.write(
        "import ipuverify, toy, toy_graph\n"
        "def test_toy():\n"
        "    with ipuverify.capture() as captured:\n"
        "        toy_graph.run(toy.X.numpy())\n"
        "    ipuverify.locate(captured, toy.scale, toy.X)\n"
    )
    project.behave(how)
    assert project.run("--emulate").status == status
    (case,) = project.entries("case")
    assert (case["id"].startswith(ROW), case["status"]) == (True, found)
    assert ("toy_graph.py:" in (case["message"] or "")) == (how == "wrong")


def test_a_failure_in_another_thread_or_in_a_teardown_counts(calls):
    calls.write(
        "import concurrent.futures, pytest, toy, ipuverify\n"
        "@pytest.fixture\n"
        "def after():\n"
        "    yield\n"
        "    with concurrent.futures.ThreadPoolExecutor() as pool:\n"
        "        pool.submit(ipuverify.assert_matches, toy.X, toy.scale, toy.X)\n"
        "def test_it(after): pass\n"
    )
    assert calls.run().status == 1
    assert [case["status"] for case in calls.entries("case")] == ["fail"]


def test_a_waiver_hides_no_other_assertion(calls):
    calls.write(f"{calls.CALLS}    assert 1 == 2\n")
    calls.write('[[waiver]]\ncase = "*"\nreason = "t12"\nexpires = 2999-01-01', "w.toml")
    calls.behave("wrong")
    assert calls.run("--emulate", "--waivers=w.toml").status == 1
