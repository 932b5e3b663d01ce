"""The workflow that users copy, step by step, in the example project."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/feed_forward"
# Gives the pinned shape alone one more rounding, of a larger number.
NOISE = """
        if x.shape == (32, 256):
            partial = partial * 1.5 - partial * 0.5
        return replicated_all"""


@pytest.fixture
def workflow(project):
    (project.folder / "test_toy.py").unlink()
    shutil.copytree(EXAMPLE, project.folder, dirs_exist_ok=True)
    steps = (EXAMPLE / ".github/workflows/ipuverify.yml").read_text()
    verify, compare = re.findall(r"^ +(?:run: )?ipuverify ((?:run|report) .*)", steps, re.M)

    def push(number):
        command = verify.replace("$PROFILE", "quick").replace("$RUN", f"ipuverify-runs/{number}")
        return [project.ipuverify(*shlex.split(each)) for each in (command, compare)]

    return push


def test_it_passes_against_its_baseline_until_a_pinned_shape_gets_noisier(project, workflow):
    verified, compared = workflow(1)
    assert (verified.status, compared.status) == (0, 0), compared.text
    assert ": 3 same" in compared.text
    builder = project.folder / "ipu_layers.py"
    builder.write_text(builder.read_text().replace("\n        return replicated_all", NOISE))
    verified, compared = workflow(2)
    assert (verified.status, compared.status) == (0, 1), verified.text + compared.text
    assert "worse: feed_forward-popxl-float16-emulator" in compared.text
