import pytest
import torch

from ipuverify import UsageError, compare
from ipuverify._budget import Limits, Tolerances

ROW = '[[row]]\nop = "rms_*"\ndtype = "float16"\nrms = 2\nreason = "café"\n'
CASE = {"op": "rms_norm", "dtype": "float16", "partials": "float32", "target": "emulator"}


def load(tmp_path, data):
    path = tmp_path / "table.toml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return Tolerances.load(path)


def test_only_hardware_departs_from_the_default():
    for target in ("emulator", "torch", "ipu_model", "ipu_hw"):
        limits = Tolerances.load().limits(**CASE | {"target": target})
        assert (limits == Limits()) == (target != "ipu_hw")


@pytest.mark.parametrize(
    "data",
    [
        ROW,
        ROW.encode("utf-8-sig"),
        ROW.encode("utf-16"),
        ROW.encode("cp1252"),
        "\n\n" + ROW.replace("\n", "  \r\n\r\n"),
        ROW.upper(),
    ],
)
def test_a_users_row_lies_over_the_packaged_table(tmp_path, data):
    table = load(tmp_path, data)
    assert table.limits(**CASE) == Limits(rms=2)
    assert table.limits(**CASE | {"op": "gated_mlp"}) == Limits()
    assert table.limits(**CASE | {"target": "ipu_hw"}).pass_roundings == 16


def test_the_more_specific_row_wins_wherever_it_stands(tmp_path):
    table = load(tmp_path, ROW + '[[row]]\ndtype = "float16"\nrms = 3\nbias = 7\nreason = "x"')
    assert table.limits(**CASE) == Limits(rms=2, bias=7)


@pytest.mark.parametrize(
    "text, words",
    [
        (ROW + "rtoll = 1", "row 1: unknown key 'rtoll'"),
        ("[defaults]", "unknown key 'defaults'"),
        (ROW + ROW, "row 2 is a duplicate of row 1 (op = 'rms_*', dtype = 'float16')"),
        (ROW.replace("café", " "), "needs a reason"),
        (ROW.replace("rms = 2", ""), "sets no limit"),
        (ROW.replace("float16", "half"), "dtype is 'half'"),
        *((ROW.replace("2", bad), "rms is") for bad in ("nan", "inf", "-1", "0", "true", '"2"')),
        ("format = 2", "has format 2"),
        ("row = 3", "must be a table"),
        ("[[row]\n", "line 1"),
        pytest.param("#" * 2**21, "limit of 1 MB", id="large"),
    ],
)
def test_a_bad_table_is_refused_by_name(tmp_path, text, words):
    with pytest.raises(UsageError, match=r"table\.toml") as error:
        load(tmp_path, text)
    assert words in str(error.value)


def test_a_ceiling_holds_whatever_the_budget_allows(tmp_path, k):
    load(tmp_path, '[[row]]\nop = "exp"\nrtol = 1e-5\nreason = "promised to a customer"')
    x, options = k.normal(64), {"tolerances": tmp_path / "table.toml"}
    assert compare(x.exp(), torch.exp, x, **options).ok
    assert compare(x.exp(), torch.exp, x, op="exp", **options).failed == ["ceiling"]


MEASURED = """
[[row]]
target = "ipu_hw"
chip = "ipu21"
sdk = "3.4.0 (69d9d03fd8) [x]"
pass_roundings = 2
roundoff_bias = 9
measured = "a probe"
reason = "its figures"
"""
ON_C600 = CASE | {"target": "ipu_hw", "chip": "IPU21", "sdk": "3.4.0 (69d9d03fd8) [x]"}


def test_a_measured_row_tightens_and_never_loosens(tmp_path):
    table = load(tmp_path, MEASURED)
    assert table.limits(**ON_C600) == Limits(function_error=6.2, pass_roundings=2, roundoff_bias=2)
    assert table.calibration(**ON_C600) == "a probe"


@pytest.mark.parametrize(
    "other", [{"chip": "ipu2"}, {"sdk": "3.4.0"}, {"chip": None}, {"target": "ipu_model"}]
)
def test_a_row_for_one_device_does_not_apply_to_another(tmp_path, other):
    table, case = load(tmp_path, MEASURED), ON_C600 | other
    assert table.limits(**case) == Tolerances.load().limits(**case)
    assert table.calibration(**case) is None


def test_a_users_own_row_overrides_a_measured_one(tmp_path):
    table = load(tmp_path, ROW + "pass_roundings = 8\n" + MEASURED)
    assert table.limits(**ON_C600).pass_roundings == 8
    assert table.calibration(**ON_C600) is None


@pytest.mark.parametrize(
    "old, new, words",
    [
        ('chip = "ipu21"', "", "needs a chip"),
        ("ipu21", "ipu*", "in full"),
        ('"a probe"', "1", "words"),
    ],
)
def test_a_measured_row_names_its_device_and_its_source(tmp_path, old, new, words):
    with pytest.raises(UsageError, match=words):
        load(tmp_path, MEASURED.replace(old, new))
