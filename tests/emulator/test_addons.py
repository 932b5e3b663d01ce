"""popxl-addons' checkpoints, repeated graphs, 4-bit weights and own ops."""

from types import SimpleNamespace

import numpy as np
import popxl
import popxl_addons as addons
import pytest
from numpy.testing import assert_array_equal
from popxl_addons.layers.linear_gq import LinearGQ
from popxl_addons.ops import group_quantize_decompress as quantising
from popxl_addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss
from popxl_addons.ops.rotary_pos_embed import trig_tables
from popxl_addons.rts import reduce_replica_sharded_graph
from popxl_addons.testing_utils import TensorInput, run_module
from popxl_addons.transforms.repeat_graph import repeat_graph


def counter():
    ir = popxl.Ir()
    with ir.main_graph:
        count = popxl.variable([0.0])
        count += 1
    return addons.TaskSession([], [], addons.NamedTensors.from_dict({"a.count": count}), ir=ir)


def test_a_checkpoint_restores_the_state_and_replaces_only_its_own_files(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/notes.txt").touch()
    with counter() as session:
        for name in ("old", "new", "new"):
            session.run()
            session.save_checkpoint(tmp_path / name)
    assert [path.name for path in tmp_path.glob("old/**/*.*")] == ["notes.txt"]
    resumed = counter()
    resumed.load_checkpoint(tmp_path / "new", "error")
    assert resumed.get_named_tensors_data().a.count == resumed.session_state["steps"] == 3
    with pytest.raises(ValueError, match=r"a\.count"):
        resumed.load_checkpoint(tmp_path / "old", "error")


def test_a_repeated_main_graph_streams_and_updates_a_shard_in_each_pass():
    ir = popxl.Ir(2)
    with ir.main_graph, popxl.in_sequence():
        variable, shard = popxl.replica_sharded_variable([0.0, 10.0])
        shard += 1
        stream = addons.host_store(popxl.ops.collectives.replicated_all_gather(shard))
    repeat_graph(ir.main_graph, 3)
    ir.num_host_transfers = 3
    with popxl.Session(ir, "ipu_hw") as session:
        assert session.run()[stream][:, 1].tolist() == [[1, 11], [2, 12], [3, 13]]
    assert session.get_tensor_data(variable).tolist() == [3, 13]


def test_four_codes_pack_into_a_word_highest_first():
    weight = np.float16([[-1, 29, 3, 1]])
    packed = quantising.group_quantize_compress_numpy(weight, 4, -1)
    assert [part.item() for part in packed] == [0x0F21, 2, -1]
    assert_array_equal(quantising.group_quantize_decompress_numpy(*packed, 0), weight.T)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_a_quantised_linear_is_exact_on_weights_that_four_bits_hold(rng, dim):
    # Any 16 neighbours, along either axis, are -8 to 7 in some order.
    weight = np.float16(np.add.outer(3 * np.arange(32), np.arange(16)) % 16 - 8)
    x, bias = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((2, 32), 16))
    layer = SimpleNamespace(weight=weight.T, bias=bias)
    (actual,) = run_module(
        LinearGQ(16, group_size=16, dim=dim),
        TensorInput(x),
        weights=lambda variables: LinearGQ.torch_mapping(variables, layer, popxl.float16, 16, dim),
    )
    assert_array_equal(actual, x @ weight + bias)


def test_half_trig_tables_are_widened_by_their_base_under_any_numpy():
    sin, _ = trig_tables(2048, 128, 10000, np.float16)
    exact = np.sin(np.arange(2048)[:, None] * 10000 ** -(np.arange(64) / 64))
    assert sin.dtype == np.float32
    assert np.abs(sin - exact).max() < 2048 * np.finfo(np.float32).eps


def test_a_reducing_graph_can_be_made_from_variable_factories():
    with popxl.Ir(2).main_graph:
        factory = addons.VariableFactory(lambda: np.zeros(6, np.float32), name="w")
        graph, names = reduce_replica_sharded_graph(addons.NamedVariableFactories(w=factory))
    assert (names, graph.graph.outputs[0].shape) == (["w"], (3,))


def test_a_masked_class_leaves_the_sharded_loss_finite(run):
    logits, labels = np.float32([[[0, -np.inf]], [[0, -np.inf]]]), np.int32([[2], [0]])
    assert_array_equal(run(cross_entropy_sharded_loss, logits, labels), np.log(np.float32([2, 2])))
