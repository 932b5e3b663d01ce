"""Each distribution has the property that it is there for."""

import pytest
import torch

from ipuverify import Operand, Split
from ipuverify._spec.data import DISTRIBUTIONS, draw_operands

OPERANDS = {
    "x": Operand((16, 64), split=Split(None, "shards")),
    "w": Operand((8, 64), "weight"),
    "gain": Operand((64,), "gain"),
}


def draw(distribution, dtype="float16", seed=0, operands=OPERANDS, **options):
    mesh = {"shards": 8}
    return draw_operands(
        operands, dtype=dtype, distribution=distribution, seed=seed, mesh=mesh, **options
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "bool"])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_data_is_finite_and_follows_from_the_seed(distribution, dtype):
    first, again, other = (draw(distribution, dtype, seed) for seed in (1, 1, 2))
    for name, tensor in first.items():
        assert (tensor.shape, tensor.dtype) == (OPERANDS[name].shape, getattr(torch, dtype))
        assert tensor.isfinite().all()
        assert torch.equal(tensor, again[name])
    assert not torch.equal(first["x"], other["x"])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32"])
def test_distinct_elements_all_differ(dtype):
    x = draw("distinct", dtype)["x"]
    assert len(x.double().unique()) == x.numel()


def test_an_outliers_square_overflows_float16():
    assert draw("outliers")["x"].square().isinf().any()


@pytest.mark.parametrize("eps", [1e-3, 1e-8])
def test_rows_near_epsilon_lie_on_both_sides_of_it(eps):
    mean_squares = draw("near_epsilon", "float32", eps=eps)["x"].square().mean(-1)
    assert eps / 32 < mean_squares.min() < eps < mean_squares.max() < eps * 32


def test_values_near_overflow_stay_below_the_operands_peak():
    operands = {"x": Operand((64, 64), peak=lambda top: top / 8)}
    assert 65504 / 16 < draw("near_overflow", operands=operands)["x"].abs().max() <= 65504 / 8


def test_unequal_shards_differ_in_scale():
    sizes = draw("unequal_shards")["x"].float().view(16, 8, 8).std((0, 2))
    assert sizes.max() > 4 * sizes.min()


def test_offset_rows_lie_far_from_zero_and_constant_rows_are_flat():
    x = draw("offset", "float32")["x"]
    assert (x.mean(-1).abs() > 4 * x.std(-1)).all()
    assert (draw("constant")["x"].diff() == 0).all()


def test_gains_are_uneven_and_some_matrices_are_not_contiguous():
    drawn = [draw("normal", seed=seed) for seed in range(16)]
    assert all(each["gain"].std() > 0.25 for each in drawn)
    assert {each["w"].is_contiguous() for each in drawn} == {True, False}
