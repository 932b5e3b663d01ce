"""Every grouping of up to 64 replicas, against the closed form of its definition."""

import popxl
import pytest

from ipuverify._device.emulator import KnownDefectWarning


@pytest.mark.parametrize("count", range(1, 65))
def test_groups_and_their_transposes_follow_the_definition(count):
    ir = popxl.Ir(count)
    sizes = range(1, count + 1)
    for stride, size in [(s, g) for s in sizes for g in sizes if count % (s * g) == 0]:
        grouping = ir.replica_grouping(stride, size)
        groups = [r % stride + stride * (r // (stride * size)) for r in range(count)]
        assert grouping.assignment == groups
        assert (grouping.stride, grouping.num_groups) == (stride if size > 1 else 1, count // size)
        transposed = grouping.transpose()
        assert transposed.assignment == [r // stride % size for r in range(count)]
        assert transposed.is_const == (1 in (stride, size) or stride * size == count)
        assert transposed.transpose() == grouping
        if size > 1:
            assert ir.replica_grouping_from_assignments(groups) == grouping


def test_a_non_constant_grouping_maps_to_a_finer_constant_one():
    grouping = popxl.Ir(8).replica_grouping_from_assignments([0, 0, 1, 1, 0, 0, 1, 1])
    assert (grouping.const_rg.stride, grouping.const_rg.group_size) == (1, 2)
    assert (grouping.to_device_map, grouping.to_host_map) == ([0, 1, 0, 1], [0, 1])
    with pytest.raises(NotImplementedError, match="non-constant"):
        _ = grouping.stride


@pytest.mark.parametrize(
    ("stride", "size", "words"),
    [(-1, 2, "Stride"), (9, 1, "Stride"), (3, 2, "factor"), (1, 0, "size"), (1, 9, "size")],
)
def test_an_impossible_stride_or_size_is_refused(stride, size, words):
    with pytest.raises(ValueError, match=words):
        popxl.Ir(8).replica_grouping(stride, size)


def test_groups_that_do_not_fit_are_refused_only_on_use():
    ir = popxl.Ir(8)
    grouping = ir.replica_grouping(1, 3)
    assert grouping.assignment == [0, 0, 0, 1, 1, 1, None, None]
    with ir.main_graph, pytest.raises(ValueError, match="divisible"):
        popxl.ops.collectives.replicated_all_reduce(popxl.constant(1.0), group=grouping)


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ([0, 0, 0, 1], "same size"),
        ([0, 0, 2, 2], "consecutively"),
        ([1, 1, 0, 0], "in order"),
        ([0, 0], "length"),
    ],
)
def test_a_bad_assignment_is_refused(assignment, words):
    with pytest.raises(ValueError, match=words):
        popxl.Ir(4).replica_grouping_from_assignments(assignment)


def test_an_assignment_of_singletons_is_refused_as_in_the_sdk():
    with pytest.warns(KnownDefectWarning), pytest.raises(ValueError, match="groups of one"):
        popxl.Ir(4).replica_grouping_from_assignments([0, 1, 2, 3])
