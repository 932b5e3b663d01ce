import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch

from ipuverify._cli import main
from ipuverify._diagnosis import failure_file

FAULT = "gate_and_up_exchanged"
MLP = {"tokens": 4, "hidden": 16, "intermediate": 8, "shards": 2}


def save(check, path):
    path.write_bytes(failure_file.encode(check, check.run(), ["stage: as it was"]))
    return path


@pytest.fixture
def saved(broken, tmp_path):
    with broken(FAULT, "gated_mlp", **MLP) as check:
        return save(check, tmp_path / "a failure.safetensors")


@pytest.fixture
def replay(capsys):
    def run(*arguments):
        status = main(["replay", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def rewrite(path, version="1", **changes):
    """With a checksum that matches."""
    with safetensors.safe_open(path, "pt") as file:
        text = json.dumps(json.loads(file.metadata()["failure"]) | changes)
    tensors = safetensors.torch.load(path.read_bytes())
    metadata = {
        "ipuverify": version,
        "failure": text,
        "crc": str(failure_file.checksum(tensors, text)),
    }
    safetensors.torch.save_file(tensors, path, metadata)


def test_a_failure_comes_back_until_its_fault_is_mended(saved, broken, replay):
    assert saved.stat().st_size < 4000
    with broken(FAULT, "gated_mlp"):
        status, out, _ = replay(saved)
    assert status == 1 and "stage: as it was" in out and "op: " in out
    assert "are the same as the saved ones" in out
    status, out, _ = replay(saved)
    assert status == 0 and "differ from the saved ones" in out


def test_another_target_runs_its_own_front_end(saved, replay):
    status, out, _ = replay(saved, "--target", "torch")
    assert status == 0 and "gated_mlp-torch-float16-torch" in out


def test_a_hardware_failure_can_be_studied_without_the_sdk(saved, replay):
    rewrite(saved, target="ipu_hw")
    status, _, error = replay(saved, "--sdk-python", saved.parent / "absent")
    assert status == 5 and "--target emulator" in error
    assert replay(saved, "--target", "emulator")[0] == 0


def test_operands_keep_their_values_and_their_layout(broken, tmp_path):
    with broken(FAULT, "gated_mlp", **MLP) as check:
        given = check.tensors | {"up": check.tensors["up"].T.contiguous().T}
        path = save(replace(check, given=given), tmp_path / "f")
    for name, tensor in failure_file.read(path).operands.items():
        assert torch.equal(tensor, given[name]) and tensor.stride() == given[name].stride()


def test_large_operands_are_saved_only_if_no_seed_gives_them(broken, tmp_path, replay, monkeypatch):
    monkeypatch.setattr(failure_file, "MOST_BYTES", 100)
    with broken(FAULT, "gated_mlp", **MLP) as check:
        drawn = save(check, tmp_path / "drawn")
        case = replace(check.case, distribution="checkpoint")
        real = save(replace(check, case=case, given=check.tensors), tmp_path / "real")
        assert failure_file.read(drawn).operands is None and failure_file.read(real).operands
        assert replay(real)[0] == 1
        status, out, _ = replay(drawn)
        assert status == 1 and "warning" not in out
        rewrite(drawn, seed=1)
        assert "its seed gives other numbers here" in replay(drawn)[1]


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (Path.unlink, "is not a file"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: path.write_text('{"type": "start"}\n'), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is damaged"),
        (lambda path: flip(path, -3), "checksum"),
        (lambda path: flip(path, path.read_bytes().index(b"tokens")), "checksum"),
        (lambda path: safetensors.torch.save_file({"w": torch.ones(2)}, path), "not a failure"),
        (lambda path: rewrite(path, version="2"), "has format '2'"),
        (lambda path: rewrite(path, seed="many"), "at `$.seed`"),
        (lambda path: rewrite(path, op="os.system"), "no layer called"),
        (lambda path: rewrite(path, dtype="complex64"), "has no row"),
        (lambda path: rewrite(path, target="tpu"), "'tpu'; use one of"),
        (lambda path: rewrite(path, limits={"rms": "wide"}), "at `$.limits[...]`"),
        (lambda path: rewrite(path, params=MLP | {"hidden": 17}), "not those that its layer"),
        (lambda path: rewrite(path, params=MLP | {"shards": 0}), "does not fit"),
        (lambda path: rewrite(path, params={}), "takes 'tokens'"),
    ],
)
def test_a_bad_file_gets_one_line(saved, replay, spoil, words):
    spoil(saved)
    status, out, error = replay(saved)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert words in error


def test_a_file_cannot_have_code_run_from_outside_the_folder(saved, replay, tmp_path, monkeypatch):
    script, project = tmp_path / "outside.py", tmp_path / "project"
    script.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    project.mkdir()
    (project / "link.py").symlink_to(script)
    monkeypatch.chdir(project)
    for source in (str(script), "../outside.py", "link.py", "outside"):
        rewrite(saved, source=source)
        assert replay(saved)[0] == 2
    assert not (tmp_path / "ran").exists()


def test_a_users_own_failure_is_shrunk_diagnosed_saved_and_replayed(tmp_path):
    project = shutil.copytree(Path(__file__).parents[2] / "examples/feed_forward", tmp_path / "p")
    builder = project / "ipu_layers.py"
    right = builder.read_text()
    builder.write_text(
        right.replace("group=self.group)", "group=self.group) / self.group.group_size")
    )

    def run(*arguments):
        command = [sys.executable, "-m", *arguments]
        return subprocess.run(command, cwd=project, capture_output=True, text=True)

    options = ["--ipuverify-out=run", "--ipuverify-reports=none"]
    assert run("pytest", "-k", "any_shape and float32", *options).returncode == 1
    entries = map(json.loads, (project / "run/run.jsonl").read_text().splitlines())
    (entry,) = (each for each in entries if each.get("status") == "fail")
    assert entry["params"]["shards"] == 2 and entry["params"]["tokens"] == 1
    looks = "looks: a constant gain of 0.5, which equals one over `shards`"
    assert entry["diagnosis"][0].startswith("op: div at ipu_layers.py:")
    assert entry["diagnosis"][-2:] == ["where: replicas 0-1 of 2", looks]
    again = run("ipuverify", "replay", f"run/{entry['replay']}")
    assert again.returncode == 1 and again.stdout.count(looks) == 2
