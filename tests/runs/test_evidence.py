"""A run is never green for what it did not verify."""

import resource
from xml.etree import ElementTree

import pytest

HALF = "toy-popxl-float16-emulator"


def waive(project, pattern):
    project.write(f'[[waiver]]\ncase = "{pattern}"\nreason = "t12"\nexpires = 2999-01-01', "w.toml")
    return "--waivers=w.toml"


def test_a_row_without_a_verdict_is_named_everywhere(project):
    project.behave("overflow")
    status, told = project.run("--reports=all")
    assert status == 5
    assert f"no verdict: {HALF}" in told
    assert sum(bool(case["diagnosis"]) for case in project.entries("case")) == 1
    for name in ("report.html", "summary.md"):
        assert f"No verdict on {HALF}" in (project.folder / "run" / name).read_text()
    junit = ElementTree.parse(project.folder / "run/junit.xml")
    assert junit.find(f".//testcase[@name='{HALF}']/error") is not None
    assert HALF in project.ipuverify("accept", "run").text


@pytest.mark.parametrize("how", ["overflow", "wrong"])
def test_a_waiver_excuses_a_row_but_a_run_needs_a_real_pass(project, how):
    project.behave(how)
    status, told = project.run(waive(project, "*float16*"))
    assert (status, f"waived: {HALF}" in told) == (0, True)
    assert project.run(waive(project, "*float16*"), "-k", "float16", out="alone").status == 5
    assert project.ipuverify("accept", "alone").status == 2


def test_a_row_that_passed_and_now_fails_under_a_waiver_is_shown(project):
    project.run(out="first")
    project.ipuverify("accept", "first")
    project.behave("wrong")
    assert f"newly waived: {HALF}" in project.run(waive(project, "*float16*")).text


def test_a_test_that_gives_no_case_has_no_verdict(project):
    project.write(
        project.ROWS.replace("    verify(", "    verify.row.dtype == 'float16' or verify(")
    )
    status, told = project.run()
    assert (status, "gave `verify` no case" in told) == (5, True)


def test_a_stage_that_the_builder_misnames_is_named(project):
    fields = 'reference=None, stages=[Stage("y", toy.scale)], graphs={"popxl": "toy_graph:stages"}'
    project.write(project.ROWS.replace("layer()", f"layer({fields})"))
    status, told = project.run()
    assert (status, "toy_graph:stages returns no 'y'" in told) == (2, True)


@pytest.mark.parametrize(
    ("mark", "words"),
    [
        ('dtype="fp16"', "'fp16'; use one of"),
        ('dtype=["float32", "fp16"]', "'fp16'; use one of"),
        ('target="ipu"', "'ipu'; use one of"),
        ('dtype="int32"', "no row on any target"),
        ('"float16"', "takes keywords"),
    ],
)
def test_a_mistyped_rows_mark_is_refused(project, mark, words):
    other = project.ROWS.replace("def test_toy", f"@pytest.mark.rows({mark})\ndef test_other")
    project.write(project.ROWS + other)
    status, told = project.run()
    assert (status, words in told) == (2, True)


def test_a_test_that_was_renamed_has_vanished(project):
    both = project.ROWS + project.ROWS.replace("test_toy", "test_other")
    project.write(both)
    project.run(out="first")
    assert project.run("--like=first", "-k", "other", out="part").status == 0
    project.write(both.replace("test_other", "test_renamed"))
    status, told = project.run("--like=first")
    assert (status, f"vanished: test_toy.py::test_other[{HALF}]" in told) == (1, True)
    project.write(project.ROWS.replace("test_toy", "test_renamed"))
    assert project.run("--like=first", out="none").status == 1


def test_a_repeat_with_no_comparable_row_is_not_verified(project):
    project.run(out="first")
    record = project.folder / "first/run.jsonl"
    record.write_text(record.read_text().replace('"chip":null', '"chip":"ipu21"'))
    assert project.run("--like=first").status == 5


def test_a_missing_folder_of_baselines_stops_the_run(project, monkeypatch):
    monkeypatch.setenv("IPUVERIFY_BASELINES", "typo")
    status, told = project.run()
    assert (status, "IPUVERIFY_BASELINES typo: no such folder" in told) == (2, True)


def test_tests_that_compare_nothing_verify_nothing(project):
    project.write("def test_it(): pass")
    status, told = project.run()
    assert (status, "nothing was verified" in told) == (5, True)
    assert project.entries("end")[0]["status"] == 5


def test_rows_that_time_left_out_are_named(project):
    status, told = project.run("--max-minutes=0.000001")
    assert status == 5
    assert f"left out: {HALF}, toy-popxl-float32-emulator: 1 skipped: --max-minutes" in told


def test_sigterm_leaves_the_reports(project):
    project.behave("interrupted")
    project.run()
    assert "Unfinished" in (project.folder / "run/summary.md").read_text()


def test_a_builder_cannot_end_the_run_with_success(project):
    project.behave("exit")
    assert project.process("ipuverify", "run", "test_toy.py").status == 3


def test_a_full_disk_gets_one_line(project):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    status, told = project.process("ipuverify", "run", "test_toy.py", "--out=run", preexec_fn=fill)
    assert (status, told.count("cannot write run/run.jsonl")) == (2, 1), told
    assert "Traceback" not in told


def test_a_pinned_shape_that_rounds_more_is_worse_whatever_the_seed(project):
    project.write(
        project.ROWS.replace(
            "toy.layer()", "toy.layer(reference=lambda x: x * 0.3 * 1.1 - x * 0.3 * 0.1)"
        )
    )
    project.run(out="first")
    project.behave("noisy")
    assert project.run("--seed=5").status == 0
    status, told = project.ipuverify("report", "run", "--baseline=first")
    assert (status, f"worse: {HALF}" in told) == (1, True)


def test_a_pinned_shape_without_a_verdict_does_not_hide_behind_its_row(project):
    pinned = project.ROWS.replace("test_toy(verify)", "test_pinned(verify, monkeypatch)")
    pinned = pinned.replace("    verify(", "    monkeypatch.setenv('TOY', 'overflow')\n    verify(")
    project.write(project.ROWS + project.ROWS.replace("test_toy", "test_more") + pinned)
    status, told = project.run()
    assert (status, f"no verdict: test_toy.py::test_pinned[{HALF}]" in told) == (5, True)


def test_a_run_that_a_test_ends_early_is_not_verified(project):
    project.write(f"{project.ROWS}\ndef test_stop(): pytest.exit('no IPUs', 0)")
    assert project.run().status == 5
    assert project.ipuverify("accept", "run").status == 2


def test_tests_that_cannot_run_are_named(project):
    project.write(
        project.ROWS
        + project.ROWS.replace("def test_toy", "@pytest.mark.rows(target='ipu_hw')\ndef test_hw")
    )
    project.write("import pytest\npytest.importorskip('absent')", "test_skipped.py")
    status, told = project.run("test_skipped.py")
    assert status == 0
    assert "left out: test_toy.py::test_hw" in told and "left out: test_skipped.py" in told


def test_a_waiver_may_name_a_pinned_case_by_its_id(project):
    project.behave("wrong")
    assert project.run(waive(project, f"{HALF}-width=64-normal-seed=0")).status == 0


@pytest.mark.parametrize(("line", "status"), [("raise SystemExit(0)", 3), ("import absent", 2)])
def test_a_replay_whose_layer_does_not_load_gets_one_line(project, line, status):
    project.behave("wrong")
    project.run()
    project.write(line)
    result = project.ipuverify("replay", *project.folder.glob("run/failures/*"))
    assert (result.status, result.text.count("\n")) == (status, 1)
