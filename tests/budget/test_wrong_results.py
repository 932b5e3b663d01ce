"""Each check is shown something wrong."""

import pytest
import torch
from torch.nn.functional import gelu, linear

from ipuverify import compare
from ipuverify.references.mlp import gated_mlp
from ipuverify.references.norms import rms_norm


@pytest.fixture(params=["ieee", "ipu"])
def mlp(request, k):
    """A correct 64 x 256 output over 4 shards, and what `compare` says of a changed one."""
    operands = k.mlp_operands()

    def failed(actual):
        verdict = compare(actual.half(), gated_mlp, *operands, shards=4, arithmetic=request.param)
        assert verdict.ok == (not verdict.failed)
        return verdict.failed

    assert not failed(k.mlp(*operands))
    return k.mlp(*operands).float(), failed, operands


@pytest.mark.parametrize("gain", [1.001, 0.999])
def test_a_gain_error_of_a_thousandth_fails(mlp, gain):
    y, failed, _ = mlp
    assert "bias" in failed(y * gain)


def test_one_truncating_multiply_fails(k, mlp):
    _, failed, operands = mlp
    assert failed(k.mlp(*operands, multiply=k.truncated)) == ["bias"]


@pytest.mark.parametrize(
    "error, check", [(0.01, "element"), (torch.nan, "finite"), (torch.inf, "finite")]
)
def test_one_wrong_element_fails(mlp, error, check):
    y, failed, _ = mlp
    y[17, 201] += error
    assert failed(y) == [check]


def test_one_row_or_column_slightly_off_fails(mlp):
    y, failed, _ = mlp
    row, column = y.clone(), y.clone()
    row[5] *= 1.002
    column[:, 9] *= 1.003
    assert "row" in failed(row)
    assert "column" in failed(column)


def test_a_small_offset_fails(mlp):
    y, failed, _ = mlp
    assert failed(y + 3e-4) == ["offset"]


def test_half_partials_fail_unless_declared(k):
    x, weight = k.normal(2, 32, 1024)
    assert "rms" in compare(k.linear(x, weight, 1, 16), linear, x, weight).failed


def test_half_partials_that_round_at_every_product_fail(k):
    x, weight = k.normal(2, 32, 1024)
    assert "rms" in compare(k.linear(x, weight, 1, 1), linear, x, weight, partials="float16").failed


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_one_rounding_too_many_fails(k, dtype):
    x, gain = k.normal(16, 256, dtype=dtype), k.normal(256, dtype=dtype)

    def narrows_last(x, gain):
        return rms_norm(x.float(), gain.float(), 1e-5).to(dtype)

    assert compare(rms_norm(x, gain, 1e-5), narrows_last, x, gain).failed == ["rms"]


def test_the_other_gelu_fails(k):
    x = k.normal(4096, dtype=torch.float32)
    assert "element" in compare(gelu(x, approximate="tanh"), gelu, x).failed


def test_a_float32_matmul_on_shortened_operands_fails(k):
    x, weight = k.normal(2, 16, 4096, dtype=torch.float32)
    assert compare(linear(x.half().float(), weight), linear, x, weight).status == "fail"


def test_shape_and_dtype_are_checked_first(k):
    x = k.normal(4, 3)
    assert str(compare(x[0], torch.exp, x)) == "the shape is (3,), but the reference's is (4, 3)"
    assert compare(x.exp().float(), torch.exp, x).failed == ["dtype"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.T.flip(0),
        lambda x: x.half(),
        lambda x: torch.cat([x.half().T, x.half().T]).float(),
        lambda x: (x * 0.25).to(torch.float8_e4m3fnuz),
        lambda x: x.to(torch.float8_e5m2fnuz).view(torch.uint8),
        lambda x: (x * 64).int() * 3,
    ],
)
def test_where_nothing_may_round_one_bit_fails(k, function):
    x = k.normal(8, 8, dtype=torch.float32)
    actual = function(x).contiguous()
    assert compare(actual, function, x).ok
    actual.view(torch.uint8)[0, 0] ^= 1
    verdict = compare(actual, function, x)
    assert (verdict.failed, verdict.bound) == (["exact"], "exact")


def test_integers_beyond_float64_are_told_apart():
    x = torch.tensor([2**60])
    assert compare(x + 1, torch.clone, x).failed == ["exact"]


def test_nan_and_infinity_must_be_where_the_reference_has_them():
    x = torch.tensor([-1.0, 0.0, 2.0])
    assert compare(x.log(), torch.log, x).ok
    for wrong in (x.log().nan_to_num(nan=0, neginf=-torch.inf), x.log().nan_to_num(torch.nan)):
        assert compare(wrong, torch.log, x).failed == ["finite"]


def test_a_clamped_overflow_is_reported_as_such(k):
    x = k.normal(8, 8, scale=200)
    actual = (x.float() ** 2).clamp(max=65504).half() / 1024
    verdict = compare(actual, lambda x: x * x / 1024, x, arithmetic="ipu")
    assert (verdict.status, verdict.ok) == ("overflow", False)
    assert verdict.headroom < 1
    assert "float16 ends at 65504" in str(verdict)


def test_shards_that_overflow_before_they_cancel_are_an_overflow():
    x = torch.tensor([[4e4, 4e4, -4e4, -3e4]]).half()
    assert compare(sum(x.T), lambda x: x.sum(1), x, shards=4).status == "overflow"


def test_an_overflow_that_the_reference_avoids_fails(k):
    x, gain = k.normal(4, 64, scale=300), k.normal(64)
    actual = x * (x * x).mean(-1, keepdim=True).rsqrt() * gain
    assert compare(actual, rms_norm, x, gain, 1e-5).status == "fail"


def test_fp8_overflow_clamps_on_an_ipu_only():
    x, fp8 = torch.tensor([1.0, 300.0, -1e4, torch.inf]), torch.float8_e4m3fnuz
    clamped = torch.tensor([1, 240, -240, torch.nan]).to(fp8)
    for actual, arithmetic in [(clamped, "ipu"), (x.to(fp8), "ieee")]:
        for tried in ("ipu", "ieee"):
            assert compare(actual, lambda x: x.to(fp8), x, arithmetic=tried).ok == (
                tried == arithmetic
            )


def test_a_budget_as_large_as_the_values_is_inconclusive(k):
    x = k.normal(256)
    verdict = compare((x + 2000) - 2000, lambda x: (x + 2000) - 2000, x)
    assert (verdict.status, verdict.ok) == ("inconclusive", False)


def test_comparing_nothing_is_no_pass():
    assert compare(torch.zeros(0), torch.exp, torch.zeros(0)).status == "inconclusive"
