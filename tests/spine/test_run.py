import subprocess
import sys

FEW = ["-k", "rms_norm-popxl-float32", "--examples=2", "--reports=none", "--out=run"]


def run(folder, *arguments):
    command = [sys.executable, "-m", "ipuverify", "run", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_suites_ignore_the_surrounding_project(tmp_path):
    (tmp_path / "conftest.py").write_text("import a_package_that_is_absent\n")
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\naddopts = -m fast\npython_files = check_*.py\nrequired_plugins = absent\n"
    )
    done = run(tmp_path, *FEW)
    assert (done.returncode, "1 passed" in done.stdout) == (0, True), done.stdout + done.stderr


def test_a_selection_that_runs_nothing_leaves_its_folder_free(tmp_path):
    mistyped, empty = (run(tmp_path, "--out=run", "-k", words) for words in ("mlp and", "absent"))
    assert (mistyped.returncode, empty.returncode) == (2, 5)
    assert "nothing was compared" in empty.stderr
    assert not (tmp_path / "run").exists()
