"""Several records: the parts of a split run, and earlier nights."""

import pytest

from ipuverify._report.report import Report


def test_the_parts_of_a_split_run_are_merged(record, row):
    whole = record(row("mlp"), row("norm"))
    parts = [record(row("mlp"), day=5), record(row("norm"), day=5.1)]
    report = Report.read(parts, baseline=whole)
    assert (report.kinds, report.run.counts["pass"], report.nights) == ({"same": 2}, 60, [])
    assert Report.read(parts[:1], baseline=whole).kinds == {"vanished": 1, "same": 1}


def test_one_unfinished_part_leaves_the_run_unfinished(record, row):
    parts = [record(row("mlp"), day=0, end=False), record(row("norm"), day=0.1)]
    assert Report.read(parts).headline.title == "Unfinished"


def test_an_earlier_night_does_not_stand_in_for_a_missing_part(record, row):
    whole = record(row("mlp"), row("norm"))
    nights = [record(row("norm"), day=5, seed=0), record(row("mlp"), day=6, seed=0)]
    assert Report.read(nights, baseline=whole).kinds == {"vanished": 1, "same": 1}


def test_the_latest_night_is_judged_and_the_others_are_history(record, row, tmp_path):
    last = record(row("mlp", scale=2), day=9)
    record(row("mlp", status="fail", message="off"), day=2)
    record(row("mlp"), day=3, end=False)
    report = Report.read([tmp_path / "runs", last])
    assert report.headline.status == 0
    told = [(night.time.day, night.failures, night.finished) for night in report.nights]
    assert told == [(3, 1, True), (4, 0, False), (10, 0, True)]
    before, now = (sum(night.levels.values()) for night in report.nights[1:])
    assert now == pytest.approx(2 * before, rel=1e-3)


def test_history_does_not_read_the_cases_of_a_finished_night(record, row, monkeypatch):
    from ipuverify._record import reader

    runs = [record(row("mlp")) for _ in range(5)]
    lines, decode = [], reader.decode
    monkeypatch.setattr(reader, "decode", lambda line: lines.append(line) or decode(line))
    assert len(Report.read(runs).nights) == 5
    assert sum(b'"type":"case"' in line for line in lines) == 30


def test_a_checkpoint_is_not_part_of_the_history_of_the_suites(record, row):
    runs = [record(row("mlp")), record(row("mlp"), model="tiny"), record(row("mlp"))]
    assert len(Report.read(runs).nights) == 2
