import itertools

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ipuverify import Case
from ipuverify.references import groupings as definitions
from ipuverify.strategies import cases, divisors, groupings, shapes
from ipuverify.suites.promises import promised

# The SDK refuses RTS on a lone replica.
GROUPINGS = groupings(group_size=64).filter(lambda each: each["replicas"] > 1)
SHAPES = shapes(long=2500)
SHARDED = st.sampled_from(["variable", "buffer"])
COPY = {"update": "copy", "distributions": ["distinct"], "stochastic": False, "steps": 2}


def supported(verify, case):
    """The shards of a transpose that is not constant lie side by side."""
    stride = 1 if case.params.get("transposed") else case.params["stride"]
    return promised(verify, case, stride, case.params.get("shard_over", 1))


def every_sharding(most_replicas):
    """Every factor of every grouping, and of every transpose that is not constant."""
    for each in definitions.every_grouping(most_replicas):
        replicas, stride, size = each.values()
        if replicas > 1:
            yield from (each | {"shard_over": k} for k in definitions.divisors(size))
        if stride > 1 and stride * size < replicas:
            flipped = each | {"transposed": True}
            yield from (flipped | {"shard_over": k} for k in definitions.divisors(stride))


@pytest.mark.layer("rts_variable")
@pytest.mark.rows(dtype="float32")
def test_every_valid_sharding_keeps_what_is_written(verify):
    # No factor divides 67, so those shards are padded.
    ways = itertools.cycle(itertools.product(["variable", "buffer"], [[67], [4, 12], [5, 3, 2]]))
    copies = (
        Case(each | {"storage": storage, "shape": shape, "update": "copy", "steps": 2}, "distinct")
        for each, (storage, shape) in zip(
            every_sharding(verify.profile.replicas), ways, strict=False
        )
    )
    verify.each(case for case in copies if supported(verify, case))


@pytest.mark.layer("rts_variable")
@given(
    case=cases(
        GROUPINGS,
        shard_over=divisors("group_size"),
        storage=SHARDED,
        shape=SHAPES,
        update="add",
        steps=2,
        stochastic=False,
    )
)
def test_an_update_in_place_lasts_from_run_to_run(verify, case):
    assume(supported(verify, case))
    verify(case)


RETRIEVAL = st.sampled_from(["all_replicas", "one_per_group"])
IN_SHARDS = cases(
    GROUPINGS,
    shard_over=divisors("group_size"),
    storage=SHARDED,
    shape=SHAPES,
    retrieval_mode="all_replicas",
    **COPY,
)
WHOLE = cases(GROUPINGS, storage="remote", shape=SHAPES, retrieval_mode=RETRIEVAL, **COPY)


@pytest.mark.layer("rts_variable")
@given(case=IN_SHARDS | WHOLE)
def test_remote_and_sharded_variables_are_read_back_in_either_mode(verify, case):
    assume(supported(verify, case))
    verify(case)


@pytest.mark.layer("rts_factors")
@pytest.mark.parametrize("distributed", [False, True], ids=["local", "distributed"])
def test_a_factor_is_refused_unless_it_divides_the_group(verify, distributed):
    verify.each(
        Case(each | {"elements": 50, "distributed": distributed})
        for each in definitions.every_grouping(verify.profile.replicas)
    )
