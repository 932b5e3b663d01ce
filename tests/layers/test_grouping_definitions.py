import math
from collections import Counter

import pytest

from ipuverify.references.groupings import assignment, every_assignment, every_grouping, transpose


@pytest.mark.parametrize(
    ("grouping", "groups", "transposed"),
    [
        ((8, 1, 4), "00001111", "01230123"),
        ((8, 2, 4), "01010101", "00112233"),
        ((8, 2, 2), "01012323", "00110011"),
        ((12, 2, 3), "010101232323", "001122001122"),
    ],
)
def test_known_groupings(grouping, groups, transposed):
    assert assignment(*grouping) == list(map(int, groups))
    assert transpose(assignment(*grouping)) == list(map(int, transposed))


def test_the_enumeration_has_every_valid_grouping_once():
    valid = [
        (replicas, stride, size)
        for replicas in range(1, 65)
        for size in range(1, 65)
        for stride in range(1, 65)
        if replicas % (stride * size) == 0 and (size > 1 or stride == 1)
    ]
    assert [tuple(each.values()) for each in every_grouping(64)] == valid


def test_the_definition_agrees_with_the_closed_form_and_transposes_back():
    for replicas, stride, size in (each.values() for each in every_grouping(64)):
        groups = assignment(replicas, stride, size)
        assert groups == [r % stride + stride * (r // (stride * size)) for r in range(replicas)]
        assert transpose(groups) == [r // stride % size for r in range(replicas)]
        assert transpose(transpose(groups)) == groups


@pytest.mark.parametrize(("replicas", "size"), [(4, 2), (6, 2), (6, 3), (8, 2), (8, 4), (5, 5)])
def test_every_partition_into_equal_groups_is_listed_once(replicas, size):
    groups = replicas // size
    ways = math.factorial(replicas) // math.factorial(size) ** groups // math.factorial(groups)
    found = list(map(tuple, every_assignment(replicas, size)))
    assert len(found) == len(set(found)) == ways
    for each in found:
        assert list(Counter(each).items()) == [(group, size) for group in range(groups)]
