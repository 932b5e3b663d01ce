"""The models that the builders make, and the SDK calls that run them."""

import ctypes
import os
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from ipuverify._device.emulator import SdkError
from ipuverify._device.graphs.poprt.builder import Graph
from ipuverify._device.worker import onnx_program
from ipuverify._device.worker.onnx_program import POPTRANSFORMER_VARIABLE, OnnxProgram
from ipuverify._device.worker.program import Program
from ipuverify._errors import Unsupported, UsageError

X = {"x": ((3, 8), "float16")}
SHARDED = {"intermediate": 12, "shards": 2, "scale": -1}
GROUPED = {"stride": 2, "group_size": 2}
FP8 = {"w_format": "F143", "w_scale": 1, "columns": 5}
BUILDERS = [
    ("layers:rms_norm", X, {"eps": 1e-5}),
    ("layers:gated_mlp", X, SHARDED),
    ("layers:int4_mlp", X, SHARDED),
    ("layers:fp8_weight_mlp", X, SHARDED),
    ("layers:fp8_mlp", X, SHARDED),
    ("ops:all_reduce", X, GROUPED),
    ("ops:all_gather", X, GROUPED | {"mode": "concat", "axis": 1}),
    ("ops:norm_ce", X, {"eps": 1e-5}),
    ("ops:softmax", X, {"stable": True}),
    ("ops:remap", X, {"after_matmul": False}),
    ("ops:kv_cache", {"step": ((), "int32"), "update": X["x"]}, {"slots": 5, "axis": 0}),
    ("ops:int4_to_half", {"packed": ((3, 8), "int8"), "scale": ((3,), "float16")}, {"axis": 1}),
    ("ops:fp8_cast", X, {"fp8_format": "F152", "scale": 0}),
    ("ops:fp8_matmul", X, FP8),
    ("ops:fp8_matmul", X, FP8 | {"x_format": "F152"}),
]


def program(builder, inputs, params, replicas=1):
    address = f"ipuverify._device.graphs.poprt.{builder}"
    return Program("poprt", address, params, replicas, inputs, ("y",), "float16")


NORM, SOFTMAX, FP8_MATMUL = (program(*BUILDERS[index]) for index in (0, 8, -1))


def exported(given):
    compiled = OnnxProgram(given)
    compiled.close()
    graph = compiled.graph
    blanks = {name: np.zeros(shape, graph.dtype(name)) for name, shape in graph.variables.items()}
    return graph.model(graph.nodes[-1].output, blanks)


@pytest.mark.parametrize("entry", BUILDERS, ids=lambda entry: entry[0])
def test_every_graph_is_valid_onnx_of_the_versions_that_popart_reads(entry):
    model = exported(program(*entry, replicas=4))
    # ONNX's own shape inference does not know that a replica has only its part of a weight.
    onnx.checker.check_model(model, full_check=not model.metadata_props)
    assert {(each.domain, each.version) for each in model.opset_import} == {
        ("", 11),
        ("ai.graphcore", 1),
    }
    assert model.ir_version == 6


def test_per_replica_weights_are_stacked_and_marked_as_popart_expects():
    model = exported(program("layers:int4_mlp", X, SHARDED, replicas=4))
    shapes = {each.name: tuple(each.dims) for each in model.graph.initializer}
    assert (shapes["gate_codes"], shapes["down_scale"]) == ((4, 6, 4), (8,))
    marks = {each.key: each.value for each in model.metadata_props}
    assert {key: value for key, value in marks.items() if key.endswith("/gate_codes")} == {
        "__comm_group_type/gate_codes": "1",
        "__comm_group_size/gate_codes": "1",
        "__variable_settings/gate_codes": "0",
    }
    assert not any(key.endswith("/down_scale") for key in marks)


def test_name_scopes_nest_as_in_popart():
    graph = Graph()
    x = graph.input("x", [2], "float16")
    with graph.nameScope("block"), graph.nameScope("norm"):
        assert graph.getNameScope() == "block/norm/"
        [y] = graph.customOp(
            opName="Remap", opVersion=1, domain="ai.graphcore", inputs=[x], attributes={"a": True}
        )
    assert y.startswith("block/norm/Remap")
    assert graph.getNameScope() == ""


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda graph: graph.op("Relu", "z"), "no tensor 'z'"),
        (lambda graph: graph.op("LayerNormalization", "x", "x"), "LayerNormalization_0"),
        (lambda graph: graph.op("MatMul", "x", "x"), "MatMul_0"),
        (lambda graph: graph.variable("x", [1], "float16"), "already has"),
        (lambda graph: graph.customOp("KVCache", 1, "ai.graphcore", ["x"], {}), "KVCache_0"),
        (lambda graph: graph.customOp("Remap", 2, "ai.graphcore", ["x"], {}), "version 2"),
    ],
)
def test_a_mistake_in_a_builder_is_one_line(mistake, cause):
    graph = Graph()
    graph.input("x", [2, 3], "float16")
    with pytest.raises(UsageError, match=cause) as raised:
        mistake(graph)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("given", "device", "route"),
    [
        (NORM, "ipu_hw", "PopRT"),
        (NORM, "ipu_model", "PopART"),
        (replace(NORM, replicas=3), "ipu_hw", "PopART"),
        (replace(NORM, rounding="stochastic"), "ipu_hw", "PopART"),
    ],
)
def test_one_compile_serves_many_weights_and_then_frees_the_device(
    monkeypatch, given, device, route
):
    import popart
    from poprt import compiler

    compiles = []

    def count(owner, name, label):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: compiles.append(label) or real(*args))

    count(compiler.Compiler, "compile", "PopRT")
    count(popart.InferenceSession, "prepareDevice", "PopART")
    compiled = OnnxProgram(given, device)
    x = np.full((given.replicas, 3, 8), 1024, np.float16)
    for gain in (2, 3):
        outputs, _ = compiled.run({"x": x}, {"gain": np.full(8, gain, np.float16)})
        np.testing.assert_array_equal(outputs["y"], np.full_like(x, gain), strict=True)
    compiled.close()
    assert compiles == [route]
    with popart.DeviceManager().acquireAvailableDevice(64) as everything:
        assert everything.isAttached


def test_a_weight_of_the_wrong_shape_is_named():
    compiled = OnnxProgram(NORM)
    with pytest.raises(UsageError, match=r"'gain' takes float16 of shape \(8,\)"):
        compiled.load({"gain": np.ones(7, np.float16)})
    compiled.close()


def test_poprt_defaults_to_half_partials():
    from poprt import compiler, runtime

    graph = Graph()
    x = graph.input("x", [1, 2064], "float16")
    graph.input("unread", [1], "float16")
    y = graph.op("MatMul", x, graph.variable("w", [2064, 1], "float16"))
    model = graph.model([y], {"w": np.ones((2064, 1), np.float16)})
    runner = runtime.Runner(compiler.Compiler.compile(model, [y]))
    outputs = {y: np.zeros((1, 1), np.float16)}
    runner.execute({x: np.float16([[2048, *[0] * 15, *[1 / 32] * 2048]])}, outputs)
    assert outputs[y] == 2048
    with pytest.raises(SdkError, match="'x' takes float16"):
        runner.execute({x: np.zeros((1, 2064))}, outputs)


def test_a_host_without_poprt_skips(monkeypatch):
    monkeypatch.setitem(sys.modules, "poprt.compiler", None)
    with pytest.raises(Unsupported, match="need PopRT"):
        OnnxProgram(NORM)


@pytest.fixture
def as_if_real(monkeypatch):
    monkeypatch.setattr("popart._EMULATED", False)
    monkeypatch.delenv(POPTRANSFORMER_VARIABLE, raising=False)


def test_a_real_sdk_skips_what_it_lacks(as_if_real, monkeypatch):
    from poprt import runtime

    monkeypatch.setattr(runtime.DeviceManager, "ipu_hardware_version", lambda self: "ipu2")
    OnnxProgram(NORM).close()
    with pytest.raises(Unsupported, match=r"for SoftmaxV3, .* --poptransformer"):
        OnnxProgram(SOFTMAX)
    with pytest.raises(Unsupported, match="needs an ipu21"):
        OnnxProgram(FP8_MATMUL)


def test_an_unbuilt_poptransformer_is_named(as_if_real, monkeypatch, tmp_path):
    monkeypatch.setenv(POPTRANSFORMER_VARIABLE, str(tmp_path))
    with pytest.raises(UsageError, match=r"`make` has run: .*custom_ops\.so"):
        OnnxProgram(SOFTMAX)


def test_custom_ops_are_compiled_two_folders_below_their_library(as_if_real, monkeypatch, tmp_path):
    from poprt import compiler

    (tmp_path / "poptransformer" / "ops").mkdir(parents=True)
    seen, start, real = [], os.getcwd(), compiler.Compiler.compile

    def compile_here(*args):
        seen.append(os.path.abspath("../.."))
        return real(*args)

    monkeypatch.setenv(POPTRANSFORMER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(ctypes.cdll, "LoadLibrary", seen.append)
    monkeypatch.setattr(compiler.Compiler, "compile", compile_here)
    OnnxProgram(SOFTMAX).close()
    assert seen == [str(tmp_path / "custom_ops.so"), str(tmp_path)]
    assert os.getcwd() == start


def test_a_size_of_device_that_the_host_lacks_is_not_waited_for(monkeypatch):
    monkeypatch.setenv("IPUVERIFY_EMULATOR_IPUS", "2")
    with pytest.raises(Unsupported, match="needs 4 IPUs"):
        OnnxProgram(replace(NORM, replicas=4))


@pytest.mark.parametrize("op_type", ["Int4ToHalf", "KVCache", "NormCE"])
def test_the_ipu_model_skips_codelets_for_real_chips(op_type):
    refusal = pytest.raises(Unsupported, match=f"{op_type} for real chips only")
    with refusal, onnx_program.custom_ops({op_type, "Add"}, "ipu_model"):
        pass
