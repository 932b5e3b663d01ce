"""Each way that a row can stand against a baseline, and the status that follows."""

import json
from xml.etree import ElementTree

import pytest

from ipuverify._report.report import Report

pytestmark = pytest.mark.usefixtures("no_plots")

FAIL = {"status": "fail", "message": "3 of 512 elements are outside", "rerun": "pytest -k it"}
HARDWARE = {"target": "ipu_hw", "engine": "Poplar SDK", "emulated": False, "chip": "ipu2"}


def labels(run, baseline=None, **options):
    report = Report.read([run], baseline=baseline, **options)
    return {change.key.op: change.kind for change in report.changes}


def test_each_row_gets_the_label_that_fits(record, row):
    steady = map(row, ("same", "worse", "better", "breaks", "gone", "loose", "lost", "bad"))
    before = record(*steady, row("mended", **FAIL))
    after = record(
        row("same", scale=1.02),
        row("worse", scale=1.25),
        row("better", scale=0.7),
        row("breaks", **FAIL),
        row("loose", limits={"rms": 2.0}),
        row("lost", cases=1, status="lost", message="the worker died"),
        row("mended"),
        row("bad", status="waived", reason="ticket 12"),
        row("fresh"),
    )
    assert labels(after, before) == {
        "same": "same",
        "worse": "worse",
        "better": "better",
        "breaks": "newly failing",
        "gone": "vanished",
        "loose": "loosened",
        "lost": "not comparable",
        "mended": "fixed",
        "bad": "newly waived",
        "fresh": "new",
    }


@pytest.mark.parametrize(
    ("change", "status", "told"),
    [
        ({}, 0, "Passed"),
        ({"scale": 0.5}, 0, "1 better"),
        ({"limits": {"rms": 1.2, "atol": 0.1}}, 0, "Passed"),
        ({"scale": 1.25}, 1, "error up 25% on the same cases"),
        ({"limits": {"rms": 1.6, "atol": 0.1}}, 1, "rms from 1.5 to 1.6"),
        ({"limits": {"rms": 1.5, "atol": None}}, 1, "atol from 0.1 to no limit"),
        ({"cases": 1, "status": "skipped", "message": "needs 16 IPUs"}, 1, "vanished"),
        (FAIL, 1, "newly failing"),
        ({"status": "lost", "message": "busy"}, 3, "lost to a device"),
    ],
)
def test_status_summary_and_junit_agree(record, row, ipuverify, change, status, told):
    limits = {"limits": {"rms": 1.5, "atol": 0.1}}
    before = record(row("mlp", **limits), row("norm"))
    after = record(row("mlp", **limits | change), row("norm"))
    result = ipuverify("report", after, "--baseline", before)
    assert result.status == status
    assert told in result.out
    assert told in (after / "summary.md").read_text()
    assert told in (after / "report.html").read_text()
    junit = ElementTree.parse(after / "junit.xml").getroot()
    assert bool(int(junit.get("failures")) + int(junit.get("errors"))) == bool(status)


def test_a_row_that_stops_being_conclusive_is_worse(record, row):
    blurred = row("mlp")
    for case in blurred[2:-5]:
        case["status"] = "inconclusive"
    assert labels(record(blurred), record(row("mlp"))) == {"mlp": "worse"}


def test_an_unfinished_run_is_a_regression(record, row, ipuverify):
    result = ipuverify("report", record(row("mlp"), row("norm"), end=False))
    assert result.status == 1
    assert "1 of 2 tests did not finish, starting with test_norm.py" in result.out


def test_rows_left_out_of_a_selection_have_not_vanished(record, row):
    before, after = record(row("mlp"), row("norm")), record(row("mlp"))
    assert labels(after, before, partial=True) == {"mlp": "same"}


def test_rows_that_a_time_limit_left_out_have_not_vanished(record, row, ipuverify):
    before = record(row("mlp"), row("norm"), row("rts"))
    left_out = [row("rts")[-1] | {"outcome": "skipped", "message": "late"}]
    cut_short = row("norm", cases=1, status="skipped", message="late", out_of_time=True)
    assert labels(record(row("mlp"), cut_short), before)["rts"] == "vanished"
    after = record(row("mlp"), cut_short, left_out)
    status, told, _ = ipuverify("report", after, "--baseline", before)
    assert status == 0
    assert "--max-minutes ran out" in told
    assert "2 of 3 rows could not be compared" in told
    assert "left out: norm-popxl-float16-emulator" in told


@pytest.mark.parametrize("other", [{"emulated": True}, {"chip": "ipu21"}, {"target": "ipu_model"}])
def test_rows_of_different_machines_are_never_compared(record, row, ipuverify, other):
    before = record(row("mlp", machine=HARDWARE | other))
    after = record(row("mlp", machine=HARDWARE, scale=2))
    assert labels(after, before) == {"mlp": "not comparable"}
    assert ipuverify("report", after, "--baseline", before).status == 5


def test_a_run_that_compared_nothing_is_not_a_pass(record, row, ipuverify):
    run = record(row("mlp", cases=1, status="inconclusive", message="the budget is too large"))
    assert ipuverify("report", run).status == 5
    assert ipuverify("accept", run).status == 2


def test_accept_keeps_a_baseline_for_each_target_and_chip(record, row, ipuverify, tmp_path):
    machines = [HARDWARE, HARDWARE | {"chip": "ipu21"}, HARDWARE | {"emulated": True}]
    for scale, machine in enumerate(machines, 1):
        assert ipuverify("accept", record(row("mlp", machine=machine, scale=scale))).status == 0
    stored = sorted(path.name for path in (tmp_path / "reports/baselines").iterdir())
    assert stored == ["emulated-ipu_hw-ipu2.json", "ipu_hw-ipu2.json", "ipu_hw-ipu21.json"]
    found = [labels(record(row("mlp", machine=each, scale=2)))["mlp"] for each in machines]
    assert found == ["worse", "same", "better"]


def test_a_report_says_what_calibrated_a_run(record, row, ipuverify):
    guessed, measured = row("mlp", machine=HARDWARE), row("mlp", machine=HARDWARE)
    measured[1]["calibration"] = "a probe of ipu2"
    assert "uncalibrated:" in ipuverify("report", record(guessed)).out
    told = ipuverify("report", record(measured)).out
    assert "calibrated by a probe of ipu2" in told
    assert "uncalibrated:" not in told


@pytest.mark.parametrize("scale", [0.5, 2])
def test_shares_of_other_budgets_are_neither_better_nor_worse(record, row, ipuverify, scale):
    ipuverify("accept", record(row("mlp", budgets=1), row("norm", budgets=1)))
    run = record(row("mlp", scale=scale), row("norm"))
    assert set(labels(run).values()) == {"not comparable"}
    status, told, _ = ipuverify("report", run)
    assert status == 0
    assert "not comparable: mlp-popxl-float16-emulator (ipu2), norm-popxl-float16" in told
    assert f"ipuverify accept {run}" in told
    assert labels(record(row("mlp", **FAIL))) == {"mlp": "newly failing", "norm": "vanished"}
    ipuverify("accept", run)
    assert set(labels(run).values()) == {"same"}


def test_runs_of_different_budgets_are_not_pooled(record, row, ipuverify):
    status, _, told = ipuverify("accept", record(row("mlp", budgets=1)), record(row("norm")))
    assert (status, "different versions of the budgets" in told) == (2, True)


@pytest.mark.parametrize("stored", ["ckpt", "./ckpt/"])
def test_every_spelling_of_a_checkpoint_has_one_baseline(record, row, ipuverify, tmp_path, stored):
    ipuverify("accept", record(row("mlp"), model="ckpt"))
    (path,) = (tmp_path / "reports/baselines").iterdir()
    path.write_text(path.read_text().replace('"ckpt"', f'"{stored}"'))
    path.rename(path.with_name(f"emulator-{stored.replace('/', '_')}.json"))
    for spelling in ("ckpt", "./ckpt/", str(tmp_path / "ckpt")):
        assert labels(record(row("mlp"), model=spelling)) == {"mlp": "same"}
    assert labels(record(row("mlp"), model="other")) == {}


def test_a_baselines_folder_that_is_missing_is_named(record, row, ipuverify, monkeypatch):
    run = record(row("mlp"))
    monkeypatch.setenv("IPUVERIFY_BASELINES", "typo")
    status, _, told = ipuverify("report", run)
    assert (status, told) == (2, "ipuverify: IPUVERIFY_BASELINES typo: no such folder\n")


def test_a_bad_run_does_not_replace_the_baseline(record, row, ipuverify, tmp_path):
    ipuverify("accept", record(row("mlp")))
    (path,) = (tmp_path / "reports/baselines").iterdir()
    kept = path.read_bytes()
    for run in (record(row("mlp", **FAIL)), record(row("mlp"), end=False)):
        result = ipuverify("accept", run)
        assert (result.status, path.read_bytes()) == (2, kept)
        assert "not accepted" in result.err


def test_accept_says_what_it_lets_through(record, row, ipuverify):
    ipuverify("accept", record(row("mlp"), row("norm")))
    told = ipuverify("accept", record(row("mlp", scale=1.5))).out
    assert "worse: mlp-" in told
    assert "vanished: norm-" in told


@pytest.mark.parametrize(
    ("damage", "told"),
    [
        (lambda text: text[:-40], "line 2: damaged baseline"),
        (lambda text: json.dumps(json.loads(text) | {"rows": [7]}), "damaged baseline"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "upgrade"),
    ],
)
def test_a_baseline_that_cannot_be_read_is_named(record, row, ipuverify, tmp_path, damage, told):
    run = record(row("mlp"))
    ipuverify("accept", run)
    (path,) = (tmp_path / "reports/baselines").iterdir()
    path.write_text(damage(path.read_text()))
    result = ipuverify("report", run)
    assert result.status == 2
    assert path.name in result.err
    assert told in result.err


def test_what_changed_in_the_environment_is_told(record, row, ipuverify):
    old, new = (
        record(row("mlp", machine=HARDWARE | {"versions": {"sdk": sdk}})) for sdk in ("3.3", "3.4")
    )
    ipuverify("report", new, "--baseline", old)
    assert "sdk, from 3.3 to 3.4" in (new / "summary.md").read_text()
