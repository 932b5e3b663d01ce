from datetime import date

import pytest

from ipuverify._errors import UsageError
from ipuverify._record.entries import CaseEntry, CaseStatus
from ipuverify._record.waivers import Waivers

FILE = """\
[[waiver]]
case = "mlp-*"
target = "ipu_hw"
sdk = "3.4"
reason = "café ticket 12"
expires = 2999-01-31
"""
CASE = {"id": "mlp-seed=1", "test": "a.py::test_it[mlp-popxl]", "target": "ipu_hw"}


def entry(status="fail", **changes):
    row = {"op": "mlp", "frontend": "popxl", "dtype": "float16", "partials": "float32"}
    return CaseEntry(**row, **CASE | changes, status=CaseStatus(status))


def reason(waivers, sdk="3.4", **changes):
    waivers.excuse(case := entry(**changes), sdk)
    return case.reason


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "waivers.toml").write_bytes(text.encode(encoding))
        return Waivers.load(tmp_path / "waivers.toml")

    return load


@pytest.mark.parametrize(
    ("change", "sdk", "waived"),
    [
        ({}, "3.4", True),
        ({}, "3.4.0+1507", True),
        ({}, "3.40", False),
        ({}, None, False),
        ({"target": "emulator"}, "3.4", False),
        ({"id": "norm-seed=1"}, "3.4", False),
    ],
)
def test_a_waiver_covers_its_pattern_target_and_sdk(load, change, sdk, waived):
    assert reason(load(FILE), sdk, **change) == (
        "café ticket 12 (until 2999-01-31)" if waived else None
    )


def test_brackets_in_a_pattern_are_those_of_a_test_name(load):
    assert reason(load(FILE.replace("mlp-*", "*::test_it[mlp-*]")))


def test_a_waiver_holds_through_its_last_day_and_then_warns(load):
    waivers = load(FILE)
    waivers.today = date(2999, 1, 31)
    assert reason(waivers)
    waivers.today = date(2999, 2, 1)
    assert reason(waivers) is None
    assert "expired on 2999-01-31" in waivers.stale(whole=False)[0]


@pytest.mark.parametrize(
    ("case", "whole", "told"),
    [
        ({"status": "waived"}, True, ""),
        ({"status": "overflow"}, True, ""),
        ({"status": "pass"}, False, "no case that it matches failed"),
        ({"status": "pass", "id": "norm"}, True, "matches no case"),
        ({"status": "pass", "id": "norm"}, False, ""),
        ({"status": "pass", "target": "emulator"}, True, ""),
    ],
)
def test_a_waiver_is_stale_only_when_the_run_shows_it(load, case, whole, told):
    waivers = load(FILE)
    waivers.observe(entry(**case), "3.4")
    assert [told in warning for warning in waivers.stale(whole=whole)] == [True] * bool(told)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (FILE, "utf-8-sig"),
        (FILE, "utf-16"),
        (FILE.replace("\n", "  \r\n\r\n"), "utf-8"),
        (FILE.replace("waiver", "Waiver").replace("case", "CASE").replace("ipu", "IPU"), "utf-8"),
        (FILE.replace("[[waiver]]", "[waiver]"), "utf-8"),
        (FILE.replace("2999-01-31", '"2999-01-31"'), "utf-8"),
        (FILE.replace("2999-01-31", "2999-01-31T12:00:00Z"), "utf-8"),
        (FILE.replace(" ", "\u00a0"), "utf-8"),
        (f'format = "1"\n{FILE}', "cp1252"),
    ],
    ids=range(9),
)
def test_files_as_people_save_them_read_like_the_clean_one(load, text, encoding):
    assert load(text, encoding).waivers == load(FILE).waivers


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("expires", "expire", "did you mean 'expires'"),
        ('reason = "café ticket 12"', "", "needs 'reason'"),
        ("2999-01-31", '"01/02/2999"', "write a date as"),
        ('"3.4"', "3.10", "in quotes"),
        ("ipu_hw", "gpu", "use one of"),
        ("[[waiver]]", "[[waiver]", "line 1"),
        ("[[waiver]]", "```toml\n[[waiver]]", "line 1.*```toml"),
        ("[[waiver]]", "format = 2\n[[waiver]]", "has format 2"),
    ],
)
def test_a_mistake_is_named_with_its_file(load, old, new, told):
    with pytest.raises(UsageError, match=rf"waivers\.toml.*{told}"):
        load(FILE.replace(old, new))
