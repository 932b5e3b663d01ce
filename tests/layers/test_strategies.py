import pytest
from hypothesis import Phase, given, settings

from ipuverify import Case, UsageError
from ipuverify._spec.data import USUAL_DISTRIBUTIONS
from ipuverify.strategies import (
    cases,
    divisors,
    groupings,
    meshes,
    multiples,
    shapes,
    sizes,
    widths,
)


def sample(strategy, count=150):
    drawn = []

    @settings(max_examples=count, derandomize=True, database=None, phases=[Phase.generate])
    @given(strategy)
    def collect(value):
        drawn.append(value)

    collect()
    return drawn


def test_cases_cover_every_usual_distribution_and_both_roundings():
    drawn = sample(cases(tokens=3))
    assert {case.distribution for case in drawn} == set(USUAL_DISTRIBUTIONS)
    assert {case.rounding for case in drawn} == {"nearest", "stochastic"}
    assert all(case.params == {"tokens": 3} for case in drawn)
    assert all(Case.from_dict(case.as_dict()) == case for case in drawn)


def test_dependent_parameters_divide_as_they_should():
    strategy = cases(meshes(), width=multiples("shards"), factor=divisors("data_parallel"))
    for params in (case.params for case in sample(strategy)):
        assert params["width"] % params["shards"] == 0 == params["data_parallel"] % params["factor"]


@pytest.mark.parametrize("largest", [1, 7, 130])
def test_sizes_reach_both_ends_and_no_further(largest):
    assert set(sample(sizes(largest), 400)) == set(range(1, largest + 1))


def test_widths_are_mostly_short_and_sometimes_long():
    assert 0 < sum(width >= 1024 for width in sample(widths())) < 50


def test_shapes_have_every_rank():
    assert {len(shape) for shape in sample(shapes())} == {1, 2, 3}


def test_groupings_are_valid_and_include_partial_strides():
    drawn = [tuple(each.values()) for each in sample(groupings())]
    assert all(replicas % (stride * size) == 0 for replicas, stride, size in drawn)
    assert any(stride > 1 and stride * size < replicas for replicas, stride, size in drawn)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: cases(distributions=["gaussian"]), "'gaussian'; use one of normal"),
        (lambda: cases(distributions="normal"), "list of names"),
        (lambda: sizes(0), "from 1 up, not 0"),
        (lambda: meshes(shards=0), "from 1 up, not 0"),
        (lambda: sample(cases(width=multiples("shards"))), "'shards' must be drawn before"),
    ],
)
def test_misuse_names_its_cause(misuse, message):
    with pytest.raises(UsageError, match=message):
        misuse()
