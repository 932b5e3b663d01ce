"""The first release's files, made on the tutorial's layer, still open, report and replay."""

import shutil
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
SELECTION = "-k", "any_shape and not half"


@pytest.fixture
def tutorial(project):
    (project.folder / "test_toy.py").unlink()
    for source in (
        TESTS.parent / "examples/feed_forward",
        TESTS / "reporting/samples/format-1/tutorial",
    ):
        shutil.copytree(source, project.folder, dirs_exist_ok=True)
    return project


def test_its_records_are_reported_against_its_baseline(tutorial):
    status, told = tutorial.ipuverify("report", "good")
    assert (status, ": 2 same" in told) == (0, True)
    status, told = tutorial.ipuverify("report", "bad", "--partial")
    assert (status, "newly failing: feed_forward-popxl-float32" in told) == (1, True)


def test_its_baseline_still_gates_a_new_run_and_says_how_to_renew_it(tutorial):
    assert tutorial.ipuverify("run", ".", *SELECTION, "--examples=6", "--out=new").status == 0
    status, told = tutorial.ipuverify("report", "good", "new")
    assert (status, "2 not comparable" in told, "ipuverify accept new" in told) == (0, True, True)


def test_its_failure_comes_back_with_its_fault_and_only_then(tutorial):
    (failure,) = tutorial.folder.glob("bad/failures/*")
    assert tutorial.ipuverify("replay", failure).status == 0
    builder = tutorial.folder / "ipu_layers.py"
    builder.write_text(builder.read_text().replace("geluerf", "gelu"))
    assert tutorial.ipuverify("replay", failure).status == 1
