"""Collectives against loops over each replica's peers. Every element is distinct."""

import numpy as np
import popart
import popxl
import pytest
from numpy.testing import assert_array_equal
from popxl.ops import collectives
from popxl_addons.array_munging import repeat_shard
from popxl_addons.ops import replicated_all_reduce_TP as tp
from popxl_addons.ops import replicated_strided_collectives as strided

from ipuverify._device.emulator import KnownDefectWarning

OPERATORS = {
    "add": lambda x: x.sum(0),
    "mean": lambda x: x.mean(0),
    "min": lambda x: x.min(0),
    "max": lambda x: x.max(0),
    "square_add": lambda x: (x * x).sum(0),
}


class Groups:
    def __init__(self, stride, size):
        self.stride, self.size = stride, size

    def __call__(self):
        return popxl.gir().replica_grouping(self.stride, self.size)

    def each(self, function, x):
        """`function(the rows of its group, its position)` for each replica."""
        results = []
        for r in range(len(x)):
            position = r // self.stride % self.size
            first = r - position * self.stride
            results.append(function(x[first :: self.stride][: self.size], position))
        return np.array(results)


@pytest.fixture(params=[(1, 1), (1, 2), (1, 8), (2, 2), (2, 4), (4, 2)], ids=str)
def groups(request):
    return Groups(*request.param)


def distinct(rng, *shape, dtype=np.float32):
    size = 8 * np.prod(shape)
    return (rng.permutation(size) - size // 2).reshape(8, *shape).astype(dtype)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("op", OPERATORS)
def test_all_reduce(run, rng, groups, op, seed):
    x = distinct(rng, 2, 3)
    actual = run(lambda t: collectives.replicated_all_reduce(t, op, groups()), x, seed=seed)
    assert_array_equal(actual, groups.each(lambda rows, _: OPERATORS[op](rows), x))


@pytest.mark.parametrize(("op", "function"), [("and", np.all), ("or", np.any)])
def test_logical_all_reduce(run, rng, groups, op, function):
    x = rng.random((8, 400)) < 0.5
    actual = run(lambda t: collectives.replicated_all_reduce(t, op, groups()), x)
    assert_array_equal(actual, groups.each(lambda rows, _: function(rows, 0), x))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
@pytest.mark.parametrize(
    "scatter", [collectives.replicated_reduce_scatter, strided.replicated_reduce_scatter_strided]
)
def test_reduce_scatter_flattens_and_pads_with_zeros(run, rng, groups, scatter, dtype):
    def expected(rows, position):
        padded = np.pad(rows.sum(0).ravel(), (0, -15 % groups.size))
        return np.split(padded, groups.size)[position]

    x = distinct(rng, 3, 5, dtype=dtype)
    actual = run(lambda t: scatter(t, group=groups()), x, seed=1)
    assert actual.dtype == dtype
    assert_array_equal(actual, groups.each(expected, x))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_gather_concatenates_and_a_slice_undoes_it(run, rng, groups, axis):
    def build(t):
        whole = collectives.replicated_all_gather(t, axis, groups())
        return whole, collectives.replicated_slice(whole, axis, groups())

    x = distinct(rng, 2, 3, 5)
    whole, again = run(build, x)
    assert_array_equal(whole, groups.each(lambda rows, _: np.concatenate(rows, axis), x))
    assert_array_equal(again, x)


def test_a_gather_can_stack_and_the_strided_one_is_flat(run, rng, groups):
    def build(t):
        stacked = collectives.replicated_all_gather(t, 0, groups(), "new_axis")
        return stacked, strided.replicated_all_gather_strided(t, groups())

    x = distinct(rng, 2, 3)
    stacked, flat = run(build, x)
    assert_array_equal(stacked, groups.each(lambda rows, _: rows, x))
    assert_array_equal(flat, stacked.reshape(8, -1))


def test_equal_replicas_still_count_one_each(run):
    x = np.float32([[1], [1], [1], [2], [1], [1], [1], [2]])
    actual = run(lambda t: collectives.replicated_all_reduce(t, group=Groups(1, 2)()), x)
    assert actual.ravel().tolist() == [2, 2, 3, 3, 2, 2, 3, 3]


def test_each_hop_rounds_in_an_order_that_the_seed_picks(run):
    x = np.float16([[2048], [1], [1], [0]])
    assert run(collectives.replicated_all_reduce, x).ravel().tolist() == [2048] * 4
    sums = {tuple(run(collectives.replicated_all_reduce, x, seed=s).flat) for s in range(20)}
    assert sums == {(2048,) * 4, (2050,) * 4}


def test_mul_computes_the_mean(run):
    with pytest.warns(KnownDefectWarning, match='"mul"') as caught:
        actual = run(lambda t: collectives.replicated_all_reduce(t, "mul"), np.float32([[3], [5]]))
    assert actual.tolist() == [[4], [4]]
    assert caught[0].filename == __file__


def test_a_negative_gather_axis_acts_as_0(run, rng):
    x = distinct(rng, 2, 3)
    with pytest.warns(KnownDefectWarning, match="acts as axis 0"):
        actual = run(lambda t: collectives.replicated_all_gather(t, -1), x)
    assert_array_equal(actual[0], np.concatenate(x, 0))


def test_a_new_axis_gather_on_a_later_axis_scrambles(run, rng):
    x = distinct(rng, 2, 3)
    with pytest.warns(KnownDefectWarning, match="scrambles"):
        actual = run(lambda t: collectives.replicated_all_gather(t, 1, None, "new_axis"), x)
    assert sorted(actual[0].flat) == sorted(x.flat)
    assert not np.array_equal(actual[0], np.stack(x, 1))


def test_a_strided_repeat_misorders_unequal_counts():
    with pytest.warns(KnownDefectWarning, match="misorders"):
        assert repeat_shard(np.arange(3), 2, 3, 0, "strided").ravel().tolist() == [0, 2, 1, 1, 0, 2]


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda t: collectives.replicated_all_reduce(t, "sum"), ValueError, "Not a valid op"),
        (lambda t: collectives.replicated_all_reduce(t, "mean"), popart.popart_exception, "int32"),
        (lambda t: collectives.replicated_slice(t), ValueError, "equally divide"),
        (lambda t: collectives.replicated_all_gather(t, Groups(1, 2)()), ValueError, "an int"),
        (lambda t: collectives.replicated_all_gather(t, 0, None, "flat"), ValueError, "one of"),
        (lambda t: tp.replicated_all_reduce(t, "max"), popart.popart_exception, "only add"),
        (
            lambda t: collectives.replicated_all_reduce(t, group=Groups(2, 2)().transpose()),
            NotImplementedError,
            "non-constant",
        ),
    ],
)
def test_what_the_sdk_refuses_is_refused(run, rng, build, error, words):
    with pytest.raises(error, match=words):
        run(build, distinct(rng, 3, dtype="int32"))


def test_an_identity_all_reduce_needs_the_patterns():
    ir = popxl.Ir(2)
    with ir.main_graph:
        tp.replicated_all_reduce_identical_inputs(popxl.variable(1.0))
    with pytest.raises(popart.popart_exception, match="apply_pre_alias_patterns"):
        popxl.Session(ir, "ipu_hw")
