"""Graphs, ordering, sessions and devices: what runs, and what the SDK refuses."""

import numpy as np
import popart
import popdist
import popxl
import popxl_addons as addons
import pytest
from popxl import ops

from ipuverify._device import emulator

SdkError = popart.popart_exception


def echo(count=1, transfers=1):
    ir = popxl.Ir(count)
    ir.num_host_transfers = transfers
    with ir.main_graph, popxl.in_sequence():
        feed, store = popxl.h2d_stream((3,), popxl.float16), popxl.d2h_stream((3,), popxl.float16)
        for step in range(transfers):
            ops.host_store(store, ops.host_load(feed) + step)
    return ir, feed, store


def test_streams_lead_with_transfers_and_then_replicas():
    ir, feed, store = echo(count=4, transfers=2)
    x = np.arange(24, dtype=np.float16).reshape(2, 4, 3)
    with popxl.Session(ir, "ipu_hw") as session:
        assert session.run({feed: x})[store].tolist() == [x[0].tolist(), (x[1] + 1).tolist()]


@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        (None, ValueError, "Missing"),
        (np.zeros(3, np.float16), ValueError, "replication_factor = 2"),
        (np.zeros((2, 4), np.float16), ValueError, "Shape mismatch"),
        (np.zeros((2, 3), np.float32), SdkError, "Type discrepancy"),
    ],
)
def test_inputs_are_neither_broadcast_nor_cast(data, error, words):
    ir, feed, _ = echo(count=2)
    with popxl.Session(ir, "ipu_hw") as session, pytest.raises(error, match=words):
        session.run({} if data is None else {feed: data})


def test_a_session_runs_only_while_attached():
    with pytest.raises(ValueError, match="Must be attached"):
        popxl.Session(echo()[0], "ipu_hw").run()


@pytest.mark.parametrize(
    ("count", "device", "error", "words"),
    [
        (2, "cpu", ValueError, "multiple devices"),
        (1, "gpu", ValueError, "Incorrect device"),
        (5, "ipu_hw", RuntimeError, "with 8 IPUs"),
    ],
)
def test_a_device_that_cannot_be_had_is_refused(monkeypatch, count, device, error, words):
    monkeypatch.setenv(emulator.IPUS_VARIABLE, "4")
    with pytest.raises(error, match=words):
        popxl.Session(echo(count)[0], device)


def test_a_program_is_tied_to_the_kind_of_device_that_it_was_compiled_for():
    session = popxl.Session(echo()[0], "ipu_hw")
    session._set_device(popart.DeviceManager().createIpuModelDevice({}))
    with pytest.raises(SdkError, match="another kind of device"), session:
        pass
    assert not session.is_attached


def test_weights_go_to_the_host_only_after_a_run(monkeypatch, capsys):
    monkeypatch.setenv("POPART_LOG_LEVEL", "DEBUG")
    ir = popxl.Ir()
    with ir.main_graph:
        weight = popxl.variable(1.0)
        weight += 1
    with popxl.Session(ir, weights_to_host_on_exit=False) as session:
        assert session.get_tensor_data(weight) == 1
        session.run()
        assert session.get_tensor_data(weight) == session.get_tensor_data(weight) == 2
    assert capsys.readouterr().err.count("weights to host") == 1


def test_there_is_one_instance():
    assert not popdist.isPopdistEnvSet()
    assert popdist.getNumInstances() == popxl.Ir("popdist").replication_factor == 1


@pytest.mark.parametrize(
    ("given", "name"),
    [(int, "int64"), (float, "float32"), (bool, "bool"), (np.zeros(1, "f2"), "float16")],
)
def test_host_types_have_the_sdks_dtypes(given, name):
    assert popxl.dtype.as_dtype(given).name == name


def test_a_python_integer_out_of_range_wraps_under_any_numpy(run):
    assert run(lambda t: t + -1, np.uint32([[0, 5]])).tolist() == [[2**32 - 1, 4]]


def whole(t):
    return ops.cast(t, popxl.int32)


def called_with(t, other):
    return ops.call(popxl.gir().create_graph(ops.relu, t), other)


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda t: t + ops.cast(t, popxl.float32), SdkError, "incompatible types"),
        (lambda t: t**2, SdkError, "incompatible types"),
        (lambda t: t + t.T, SdkError, "not aligned"),
        (lambda t: t @ t, SdkError, "contracted dimensions"),
        (lambda t: ops.matmul(whole(t), whole(t).T), SdkError, "Unsupported type for matmul"),
        (lambda t: ops.swish(whole(t)), SdkError, "Unsupported type for swish"),
        (lambda t: t.reshape((4,)), SdkError, "cannot reshape"),
        (lambda t: ops.cast(t, popxl.float8_143), TypeError, "pow2scale_cast_to_fp8"),
        (lambda t: popxl.dtype.as_dtype("bfloat16"), ValueError, "bfloat16"),
        (lambda t: ops.sigmoid(t), AttributeError, "sigmoid"),
        (lambda t: popxl.gir().create_graph(lambda: t * t), ValueError, "not in the current Graph"),
        (lambda t: popxl.gir().create_graph(lambda: popxl.variable(1)), ValueError, "main graph"),
        (lambda t: called_with(t, t.T), SdkError, "does not match"),
        (lambda t: called_with(t, [t, t]), ValueError, "Too many"),
        (lambda t: t + t.copy_to_ipu(1), ValueError, "different IPUs"),
        (lambda t: ops.host_store(popxl.d2h_stream((6,), t.dtype), t), ValueError, "shape"),
    ],
)
def test_what_the_sdk_refuses_is_refused(run, build, error, words):
    with pytest.raises(error, match=words):
        run(build, np.ones((1, 2, 3), np.float16))


def test_a_misspelt_option_is_refused():
    with pytest.raises(AttributeError, match="partialsTypeMatmuls"):
        popxl.Ir()._pb_ir.getSessionOptions().partialsTypeMatmuls = "half"


def test_a_call_changes_its_input_only_by_reference(run):
    def by_value(t):
        t += 1

    def by_reference(t: popxl.TensorByRef):
        t += 10

    def build(x):
        for function in (by_value, by_reference):
            ops.repeat(popxl.gir().create_graph(function, x), 3, x)
        return x

    assert run(build, np.float32([[0]])).item() == 30


def test_an_in_place_view_writes_through(run):
    def build(x):
        ops.add_(ops.slice_(x.T_, 1, 2), popxl.constant(10.0))
        return x

    assert run(build, np.float32([[[1, 2], [3, 4]]])).tolist() == [[[1, 12], [3, 14]]]


def test_an_unordered_in_place_op_is_refused():
    ir = popxl.Ir()
    with ir.main_graph:
        weight = popxl.variable(1.0)
        addons.host_store(weight * 2)
        weight += 1
    with pytest.raises(SdkError, match="Inplacing ambiguity"):
        popxl.Session(ir)


def test_unordered_calls_may_share_a_tensor_that_they_change():
    def count(t: popxl.TensorByRef):
        t += 1

    ir = popxl.Ir()
    with ir.main_graph:
        steps = popxl.variable(0.0)
        for graph in [ir.create_graph(count, steps)] * 2:
            ops.call(graph, steps)
    with popxl.Session(ir) as session:
        session.run()
        assert session.get_tensor_data(steps) == 2


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (ops.collectives.replicated_all_reduce_, "w_all_reduce"),
        (ops.collectives.replicated_reduce_scatter, "w_reduce_scattered"),
        (lambda t: ops.cast(t.T.reshape((2,)), popxl.float16), "w_T_reshaped_float16"),
        (lambda t: ops.split(t, 2)[1], "w_split_1"),
        (lambda t: ops.var_updates.accumulate_(t, t), "accumulate__w"),
        (ops.io_tile_copy, "w_iotilecopy"),
        (ops.relu_, "relu_inplace_out"),
        (ops.relu, "relu_out"),
    ],
)
def test_an_output_has_the_sdks_name(function, name):
    with popxl.Ir(2).main_graph:
        assert function(popxl.variable([1.0, 2.0], name="w")).name == name


def test_an_application_can_detach_by_hand_and_attach_again():
    ir, feed, store = echo()
    session = popxl.Session(ir, "ipu_hw")
    for _ in range(2):
        session.__enter__()
        assert session.run({feed: np.ones(3, np.float16)})[store].tolist() == [1, 1, 1]
        before = session._was_attached_stack.pop()
        session._device.detach()
        session._pb_session.setEngineIsLoaded(False)
        if isinstance(before, popart.DeviceInfo):
            session._set_device(before)
        assert not session.is_attached


@pytest.mark.parametrize(("in_sequence", "results"), [(True, {2}), (False, {0, 2})])
def test_a_seed_reorders_ops_that_nothing_orders(run, in_sequence, results):
    def build(x):
        buffer = popxl.remote_buffer(x.shape, x.dtype)
        with popxl.in_sequence(in_sequence):
            ops.remote_store(buffer, 0, x)
            return ops.remote_load(buffer, 0)

    x = np.float32([[2]])
    assert run(build, x).item() == 2
    assert {run(build, x, seed=seed).item() for seed in range(20)} == results
