"""Variables, remote buffers and replicated tensor sharding."""

import numpy as np
import popart
import popxl
import popxl_addons as addons
import pytest
from numpy.testing import assert_array_equal
from popxl import _weights, ops

from ipuverify._device import emulator

SHARDINGS = [
    (stride, size, shards)
    for stride, size in [(1, 8), (1, 4), (1, 2), (2, 4), (2, 2), (4, 2), (1, 1)]
    for shards in (1, 2, 4, 8)
    if shards <= size
]


def numbered(groups, *shape, dtype=np.float32):
    """Host data for a variable: it has no group axis if there is one group."""
    data = np.arange(groups * np.prod(shape), dtype=dtype).reshape(groups, *shape)
    return data if groups > 1 else data[0]


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("mode", ["one_per_group", "all_replicas"])
@pytest.mark.parametrize(("stride", "size", "shards"), SHARDINGS)
def test_a_padded_shard_is_gathered_updated_and_read_back(stride, size, shards, mode, seed):
    ir = popxl.Ir(8)
    grouping, data = ir.replica_grouping(stride, size), numbered(8 // size, 3, 5)
    with ir.main_graph, popxl.in_sequence():
        variable, shard = popxl.replica_sharded_variable(
            data, replica_grouping=grouping, shard_over=shards, retrieval_mode=mode
        )
        holders = ir.replica_grouping(stride, shards)
        whole = ops.collectives.replicated_all_gather(shard, group=holders)
        stream = addons.host_store(whole)
        shard += ops.collectives.replica_sharded_slice(whole, holders)
    assert (shard.shape, shard.meta_shape) == ((-(-15 // shards),), (3, 5))
    by_replica = data.reshape(-1, 3, 5)[grouping.assignment]
    emulator.set_seed(seed)
    with popxl.Session(ir, "ipu_hw") as session:
        assert_array_equal(session.run()[stream], by_replica)
        assert_array_equal(session.run()[stream], 2 * by_replica)
    expected = by_replica if mode == "all_replicas" and size > 1 else data
    assert_array_equal(session.get_tensor_data(variable), 4 * expected)


def test_a_seed_hides_the_order_inside_a_shard_and_may_change_between_runs():
    ir, data = popxl.Ir(2), numbered(1, 8)
    with ir.main_graph:
        _, shard = popxl.replica_sharded_variable(data)
        raw = addons.host_store(shard)
        whole = addons.host_store(ops.collectives.replicated_all_gather(shard))
    with popxl.Session(ir, "ipu_hw") as session:
        for seed in (None, 1, 2, None):
            emulator.set_seed(seed)
            got = session.run()
            assert np.array_equal(got[raw].ravel(), data) == (seed is None)
            assert_array_equal(got[whole], [data, data])


@pytest.mark.parametrize(
    ("count", "shards", "error"),
    [(8, 3, ValueError), (8, 16, ValueError), (8, 0, ZeroDivisionError), (1, 1, ValueError)],
)
def test_an_invalid_sharding_factor_gets_the_sdks_error(count, shards, error):
    with popxl.Ir(count).main_graph, pytest.raises(error):
        popxl.replica_sharded_variable(numbered(1, 16), shard_over=shards)


def test_shards_of_different_things_do_not_mix():
    with popxl.Ir(2).main_graph:
        a, b = (popxl.replica_sharded_variable(numbered(1, *s))[1] for s in ((2, 3), (3, 2)))
        with pytest.raises(popart.popart_exception, match="meta shapes"):
            a + b


def test_a_non_constant_grouping_places_a_variable():
    ir, data = popxl.Ir(8), numbered(2, 3)
    with ir.main_graph:
        grouping = ir.replica_grouping(2, 2).transpose()
        stream = addons.host_store(popxl.variable(data, replica_grouping=grouping))
    with popxl.Session(ir, "ipu_hw") as session:
        assert_array_equal(session.run()[stream], data[[0, 0, 1, 1, 0, 0, 1, 1]])


def test_an_instance_holds_its_own_groups_of_a_global_variable():
    ir, data = popxl.Ir(2), numbered(4, 3)
    options = ir._pb_ir.getSessionOptions()
    options.enableDistributedReplicatedGraphs = True
    options.globalReplicationFactor, options.globalReplicaOffset = 4, 2
    with ir.main_graph:
        grouping = ir.replica_grouping(group_size=1)
        stream = addons.host_store(popxl.variable(data, replica_grouping=grouping))
    with popxl.Session(ir, "ipu_hw") as session:
        assert_array_equal(session.run()[stream], data[2:])


def test_each_replica_addresses_its_own_remote_entries(run):
    def build(x, offset):
        buffer = popxl.remote_buffer(x.shape, x.dtype, entries=2)
        for entry in (0, 1):
            ops.remote_store(buffer, entry, -x)
        ops.remote_store(buffer, offset, x)
        return ops.remote_load(buffer, 0), ops.remote_load(buffer, 1)

    x = np.float32([[1], [2]])
    assert np.array(run(build, x, np.int32([1, 0]))).tolist() == [[[-1], [2]], [[1], [-2]]]
    with pytest.raises(popart.popart_exception, match="outside a remote buffer"):
        run(build, x, np.int32([0, 2]))


@pytest.mark.parametrize("huge", [False, True])
def test_weights_are_written_updated_and_never_shared_with_the_caller(monkeypatch, huge):
    if huge:
        monkeypatch.setattr(_weights, "_HUGE", 0)
        monkeypatch.setattr(emulator.replicas, "_COPY_LIMIT", 0)
    ir, data = popxl.Ir(4), numbered(2, 3, 3, dtype=np.float16)
    with ir.main_graph, popxl.in_sequence():
        weight = popxl.variable(data * 0, replica_grouping=ir.replica_grouping(group_size=2))
        stream = addons.host_store(weight @ weight)
        weight += 1
    with popxl.Session(ir, "ipu_hw") as session:
        given = data.copy()
        session.write_variables_data({weight: given})
        given[...] = 0
        assert_array_equal(session.run()[stream], (data @ data).repeat(2, 0))
        session.get_tensor_data(weight)[...] = 0
        assert_array_equal(session.get_tensor_data(weight), data + 1)
        assert not given.any()


@pytest.mark.parametrize(
    ("data", "error"),
    [(np.zeros((2, 3)), TypeError), (np.zeros(3, np.float32), ValueError)],
    ids=["dtype", "shape"],
)
def test_written_weights_are_not_converted(data, error):
    ir = popxl.Ir(2)
    with ir.main_graph:
        weight = popxl.variable(numbered(2, 3), replica_grouping=ir.replica_grouping(group_size=1))
        weight += 1
    with pytest.raises(error, match="must match"):
        popxl.Session(ir, "ipu_hw").write_variables_data({weight: data})


def test_a_remote_buffer_takes_what_fits_of_a_larger_variable():
    ir = popxl.Ir(2)
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((2, 2), popxl.float32)
        variable = popxl.remote_variable(numbered(2, 2, 2), buffer)
        ops.remote_store(buffer, 0, ops.remote_load(buffer, 0) + 10)
    with popxl.Session(ir, "ipu_hw") as session:
        session.run()
    assert session.get_tensor_data(variable).ravel().tolist() == [10, 11, 12, 13, 4, 5, 6, 7]
