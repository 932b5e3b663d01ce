"""The target and its worker, without pytest between them."""

import os
import shutil
import sys
from dataclasses import replace

import pytest
import torch

from ipuverify._device.worker.program import Program, Refused
from ipuverify._errors import DeviceError, Unavailable, Unsupported, UsageError
from ipuverify._targets.sdk import GraphError, SdkTarget
from ipuverify._targets.settings import Settings


@pytest.fixture
def start(host):
    targets = []

    def start(name="ipu_hw", **changes):
        settings = Settings(
            sdk_python=host.python, sdk_enable=(str(host.enable),), sdk_source=(str(host.project),)
        )
        targets.append(SdkTarget(name, replace(settings, **changes)))
        targets[-1].start()
        return targets[-1]

    yield start
    for target in targets:
        target.shut_down()
    assert not host.leftovers()


def multiplies(target, replicas=1, builder="troubles:build", **params):
    x = torch.arange(replicas * 8, dtype=torch.float16).reshape(replicas, 2, 4)
    gain = torch.tensor([1, -2, 0.5, 4], dtype=torch.float16)
    inputs = {"x": ((2, 4), "float16")}
    program = Program("popxl", builder, {"hidden": 4, **params}, replicas, inputs, ("y",))
    outputs, changed = target.run(program, {"x": x}, {"gain": gain}, 0)
    return torch.equal(outputs["y"], x * gain) and not changed


def test_a_graph_runs_under_python_38_and_is_called_emulated(python38, start):
    target = start()
    assert multiplies(target, replicas=4)
    about = target.describe()
    assert about.emulated and "emulator" in about.engine
    assert about.versions["python"].startswith("3.8.")
    assert about.versions["numpy"].startswith("1.24.")
    assert "PYTHONPATH" not in os.environ


def test_the_emulator_can_have_an_interpreter_of_its_own(python38, start):
    target = start("emulator", emulator_python=python38, sdk_python="absent", sdk_enable=("no",))
    assert multiplies(target, replicas=3)
    assert target.describe().versions["python"].startswith("3.8.")


def test_what_the_host_cannot_hold_is_skipped_with_the_reason(start, monkeypatch):
    monkeypatch.setenv("IPUVERIFY_EMULATOR_IPUS", "4")
    target = start()
    assert [count for count in range(1, 20) if target.fits(count)] == [1, 2, 4]
    with pytest.raises(Unsupported, match="needs 8 IPUs, and the host has 4"):
        multiplies(target, replicas=8)
    with pytest.raises(Unsupported, match="powers of two"):
        multiplies(target, replicas=3)
    with pytest.raises(Unsupported, match="does not fit the device's memory"):
        multiplies(target, trouble="too_large")
    target.settings = replace(target.settings, max_ipus=2)
    with pytest.raises(Unsupported, match="needs 4 IPUs, and --max-ipus is 2"):
        multiplies(target, replicas=4)
    assert multiplies(target, replicas=2)


def test_the_simulator_needs_no_ipu_and_hardware_does(start, monkeypatch):
    monkeypatch.setenv("IPUVERIFY_EMULATOR_IPUS", "0")
    assert multiplies(start("ipu_model"), replicas=2)
    with pytest.raises(Unavailable, match="finds no IPU"):
        start()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sdk_enable": ()}, "no Poplar SDK under .*No module named 'popart'"),
        ({"sdk_enable": ("/absent/enable.sh",)}, "no such script: /absent/enable.sh"),
        ({"sdk_python": "/absent/python"}, "/absent/python"),
    ],
)
def test_a_missing_part_is_named_in_one_line(start, changes, cause):
    with pytest.raises(Unavailable, match=rf"\Aipu_hw cannot run: .*{cause}.*emulator.*\Z"):
        start(**changes)


def test_each_kind_of_trouble_costs_its_own_case_only(start):
    target = start()
    for trouble, kind, words in [
        ("crash", DeviceError, "the worker was killed by SIGKILL\n(.*\n)*last words"),
        ("link_down", DeviceError, "link training failed"),
        ("refused", Refused, r"\Apoplar_exception: no group of one\nin gcl::allReduce\Z"),
        ("typo", GraphError, "TypeError(.*\n)*.*troubles.py"),
    ]:
        with pytest.raises(kind, match=words):
            multiplies(target, trouble=trouble)
        assert multiplies(target)
    with pytest.raises(UsageError, match=r"No module named 'absent'.*--sdk-source"):
        multiplies(target, builder="absent:build")
    with pytest.raises(UsageError, match="plain data"):
        multiplies(target, at=object())
    assert multiplies(target)


def test_a_worker_that_died_between_programs_costs_no_case(start, host):
    target = start()
    assert multiplies(target)
    for process in host.processes():
        if "serve(" in " ".join(process.cmdline()):
            process.kill()
            host.wait_until(lambda process=process: not process.is_running())
    assert multiplies(target, replicas=2)


def test_a_worker_that_heeds_no_signal_is_ended_too(start):
    target = start(sdk_wait=0.1)
    assert multiplies(target, trouble="freeze", at=2)
    target.settings = replace(target.settings, sdk_timeout=0.2)
    with pytest.raises(DeviceError, match="gave no answer"):
        multiplies(target, trouble="freeze", at=2)


def test_a_program_that_keeps_crashing_is_given_up(start):
    target = start()
    for words in ("SIGKILL", "SIGKILL", "not tried again"):
        with pytest.raises(DeviceError, match=words):
            multiplies(target, trouble="crash")
    assert multiplies(target)


def test_busy_ipus_lose_the_case_until_they_are_free(start):
    target = start(sdk_wait=0.1)
    with pytest.raises(DeviceError, match="still busy"):
        multiplies(target, trouble="occupy")
    assert multiplies(target, trouble="vacate")


def test_the_wait_for_ipus_counts_only_while_waiting_for_them(start):
    """With the wait added to the timeout, the hung builder would wake and answer."""
    target = start(sdk_wait=900)
    assert multiplies(target)
    target.settings = replace(target.settings, sdk_timeout=2)
    assert multiplies(target, trouble="occupy_for_a_while")
    with pytest.raises(DeviceError, match="gave no answer in 2 s"):
        multiplies(target, trouble="hang")


def test_what_the_emulator_refuses_is_an_error_of_the_graph(start, host):
    with pytest.raises(GraphError, match="no group of one"):
        multiplies(start("emulator", emulator_python=host.python), trouble="refused")


def test_a_case_that_outlasts_the_run_is_skipped_and_not_lost(start):
    target = start()
    target.settings = replace(target.settings, started=Settings().started, max_minutes=0.01)
    with pytest.raises(Unsupported, match="--max-minutes ran out"):
        multiplies(target, trouble="hang")


@pytest.fixture
def ssh(host, monkeypatch):
    """An `ssh` that runs its command here, in an empty folder, and notes the host."""
    (host.folder / "bin").mkdir()
    (host.folder / "home").mkdir()
    script = host.folder / "bin" / "ssh"
    script.write_text(
        f"#!{sys.executable}\nimport os, sys\n"
        "if sys.argv[-2] != 'ipu-host': sys.exit(255)\n"
        f"os.chdir({str(host.folder / 'home')!r})\n"
        "os.execvp('sh', ['sh', '-c', sys.argv[-1]])\n"
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")


def test_a_distant_host_is_sent_ipuverify_and_the_sources(ssh, start, host):
    target = start(sdk_host="ipu-host")
    shutil.rmtree(host.project)
    assert multiplies(target, replicas=2)
    assert not list((host.folder / "home").iterdir())


def test_a_host_that_cannot_be_reached_is_named(ssh, start):
    with pytest.raises(Unavailable, match="on ssh=elsewhere"):
        start(sdk_host="ssh=elsewhere")
    with pytest.raises(UsageError, match="give a host's name"):
        start(sdk_host="python=python3")
