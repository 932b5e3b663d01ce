import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ipuverify import Case
from ipuverify.references.groupings import divisors, every_assignment, every_grouping
from ipuverify.strategies import cases, groupings, meshes, sizes
from ipuverify.suites.promises import promised

EXACT = {"distributions": ["distinct"], "stochastic": False}


@pytest.mark.layer("grouping")
def test_every_grouping_and_its_transpose_follow_the_definition(verify):
    verify.each(Case(grouping | {"columns": 2}, "distinct") for grouping in every_grouping(64))


@pytest.mark.layer("grouping")
def test_every_explicit_assignment_of_up_to_8_replicas_is_kept(verify):
    # The SDK refuses a list in which every replica is alone.
    verify.each(
        Case(
            {"replicas": count, "group_size": size, "assignment": groups, "columns": 2}, "distinct"
        )
        for count in range(2, 9)
        for size in divisors(count)[1:]
        for groups in every_assignment(count, size)
    )


@st.composite
def assignments(draw):
    """Equal groups of shuffled replicas, numbered in order of their first members."""
    grouping = draw(groupings(group_size=64).filter(lambda each: each["group_size"] > 1))
    count, size = grouping["replicas"], grouping["group_size"]
    labels = [place // size for place in draw(st.permutations(range(count)))]
    order = list(dict.fromkeys(labels))
    return {"replicas": count, "group_size": size, "assignment": list(map(order.index, labels))}


@pytest.mark.layer("grouping")
@given(case=cases(assignments(), columns=sizes(3), **EXACT))
def test_larger_explicit_assignments_are_kept(verify, case):
    verify(case)


@pytest.mark.layer("mesh_groups")
@given(case=cases(meshes(data_parallel=4, shards=4, hidden_shards=4), columns=sizes(3), **EXACT))
def test_each_group_of_a_2d_mesh_gathers_its_own_replicas(verify, case):
    assume(promised(verify, case, case.params["hidden_shards"], case.params["shards"]))
    verify(case)
