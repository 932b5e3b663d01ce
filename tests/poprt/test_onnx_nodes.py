"""What the emulator makes of single nodes, and what it refuses."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

from ipuverify import assert_matches
from ipuverify._device.emulator import SdkError
from ipuverify._device.emulator.onnx_graph import Model, SessionChoices
from ipuverify._device.graphs.poprt import ops
from ipuverify._device.graphs.poprt.ops import custom


def half(values):
    return np.array(values, np.float16)


def test_float16_is_rounded_between_nodes(run):
    def there_and_back(graph, x, one):
        return graph.op("Sub", graph.op("Add", x, one), x)

    assert run(there_and_back, half([2048, 100]), half([1, 1])).tolist() == [0, 1]


def test_float16_overflow_clamps_or_traps(run):
    def square(graph, x):
        return graph.op("Mul", x, x)

    assert run(square, half([300])) == 65504
    with pytest.raises(SdkError, match="Mul node 'Mul_0': floating point exception"):
        run(square, half([300]), enableFloatingPointChecks=True)


def test_moving_data_keeps_infinity(run):
    assert run(lambda graph, x: graph.op("Transpose", x), half([[np.inf]])) == np.inf


@pytest.mark.parametrize(
    ("option", "attribute", "total"),
    [("", {}, 2112), ("half", {}, 2048), ("half", {"__partials_type": "FLOAT"}, 2112)],
)
def test_half_partials_stagnate(run, option, attribute, total):
    x = half([[2048, *[0] * 15, *[1 / 32] * 2048]])

    def product(graph, x, w):
        return graph.op("MatMul", x, w, **attribute)

    assert run(product, x, np.ones_like(x.T), partialsTypeMatMuls=option) == total


def test_two_fp8_operands_get_half_partials_whatever_is_asked(run):
    def product(graph, x, w, cast):
        x = ops.fp8_cast(graph, x, fp8_format="F152", scale=0) if cast else x
        w = ops.fp8_cast(graph, w, fp8_format="F152", scale=0)
        return ops.fp8_product(graph, x, w, ("F152", "F152"), (0, 0))

    x = half([[2048, *[0] * 15, *[1 / 32] * 2048]])
    assert run(lambda *given: product(*given, cast=True), x, np.ones_like(x.T)) == 2048
    assert run(lambda *given: product(*given, cast=False), x, np.ones_like(x.T)) == 2112


@pytest.mark.filterwarnings("ignore:SDK 3.4 defect")
def test_a_float16_mean_overflows_with_its_sum(run):
    mean = run(lambda graph, x: graph.op("ReduceMean", x, axes=[-1]), half([[40000, 40000]]))
    assert mean == 65504 / 2


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_standard_softmax_spans_every_axis_from_its_own(run, dtype):
    x = np.random.default_rng(0).normal(size=(5, 3, 4)).astype(dtype)
    y = run(lambda graph, x: graph.op("Softmax", x, axis=1), x)
    assert_matches(y, lambda x: torch.softmax(x.flatten(1), 1).view(5, 3, 4), x, arithmetic="ipu")


def test_the_unstable_softmax_goes_wrong_past_the_range_of_exp(run):
    x = half([[12, 20]])
    assert run(lambda graph, x: ops.softmax(graph, x, stable=False), x)[0, 0].round(2) == 0.5
    assert run(lambda graph, x: ops.softmax(graph, x, stable=True), x)[0, 0].round(2) == 0


def test_a_cache_is_undefined_before_its_first_reset(run):
    def cache(graph, step, update):
        return ops.kv_cache(graph, step, update, slots=3, axis=0)

    np.testing.assert_array_equal(run(cache, np.int32(0), half([7])), [7, 0, 0])
    np.testing.assert_array_equal(run(cache, np.int32(1), half([7])), [7, np.nan, np.nan])


@pytest.mark.parametrize(
    ("axis", "scale", "expected"),
    [(0, [1, 10], [[1, -80], [-1, 70]]), (1, [10], [[10], [-10], [-80], [70]])],
)
def test_the_high_nibble_comes_first(run, axis, scale, expected):
    packed = np.array([[0x1F, 0x87]], np.uint8).view(np.int8)
    y = run(lambda *given: ops.int4_to_half(*given, axis=axis), packed, half(scale))
    assert y.tolist() == expected


@pytest.mark.parametrize(("operator", "expected"), [(0, [4, 6]), (2, [3, 8]), (8, [1, 2])])
def test_a_strided_all_reduce(run, operator, expected):
    attributes = {"__collectiveOperator": operator, "__collectiveReplicaGrouping": [4, 2, 2]}

    def reduce(graph, x):
        return custom(graph, "ReplicatedAllReduce", x, **attributes)

    assert run(reduce, half([1, 2, 3, 4]), replicas=4)[:2].tolist() == expected


def model_of(nodes, inputs, opset=11):
    infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for name, (dtype, shape) in inputs.items()
    ]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.graphcore", 1)]
    graph = helper.make_graph(nodes, "test", infos, [])
    return helper.make_model(graph, opset_imports=opsets, ir_version=6).SerializeToString()


def test_a_computed_shape_is_folded():
    nodes = [
        helper.make_node("Shape", ["like"], ["shape"]),
        helper.make_node("Abs", ["shape"], ["same"]),
        helper.make_node("Reshape", ["x", "same"], ["y"]),
        helper.make_node("Split", ["y"], ["top", "bottom"]),
    ]
    model = Model(
        model_of(nodes, {"x": ("f2", [6]), "like": ("f2", [2, 3])}), SessionChoices("half")
    )
    inputs = {"x": half([range(6)]), "like": np.zeros((1, 2, 3), "f2")}
    assert model.run(inputs, ["bottom"])[0].tolist() == [[[3, 4, 5]]]


ROWS, GAIN, SCALE = ("f2", [2, 8]), ("f2", [8]), ("i4", [1])
NORM, CODES = {"num_groups": 2, "stable_algo": 0}, ("u1", [8, 8])
CACHE, PACKED = [("i4", []), ROWS], ("i1", [2, 8])
FP8_MATMUL, FP8_CAST = "FP8MatMulWithoutShapeInfer", "CastToUint8WithoutShapeInfer"
REFUSED = [
    ("AttentionMask", [ROWS], {}, "no such op"),
    ("Remap", [ROWS, ROWS], {}, "2 inputs, but takes 1"),
    ("NormCE", [("f4", [2, 8]), GAIN, GAIN], NORM, "float32, not float16"),
    ("NormCE", [("f2", [2, 6]), ("f2", [6]), ("f2", [6])], NORM, "width is 6"),
    ("NormCE", [("f2", [2, 8192]), ("f2", [8192]), ("f2", [8192])], NORM, "width is 8192"),
    ("NormCE", [ROWS, GAIN, ("f2", [4])], NORM, "8 elements"),
    ("NormCE", [ROWS, GAIN, GAIN], NORM | {"num_groups": 1}, "number of rows, 2"),
    ("NormCE", [ROWS, GAIN, GAIN], NORM | {"stable_algo": 1}, "stable_algo must be 0"),
    ("NormCE", [ROWS, GAIN, GAIN], {"num_groups": 2}, "stable_algo is required"),
    ("NormCE", [ROWS, GAIN, GAIN], NORM | {"epsilon": 1}, "must be float"),
    ("SoftmaxV3", [ROWS], {}, "axis is 0"),
    ("SoftmaxV3", [GAIN], {"axis": -1}, "rank 1"),
    ("SoftmaxV3", [("i4", [2, 8])], {"axis": -1}, "int32"),
    ("KVCache", CACHE, {"max_len": 4, "sequence_axis": -1}, "sequence_axis is -1"),
    ("KVCache", CACHE, {"max_len": 4}, "the update's length is 2"),
    ("KVCache", CACHE, {"max_len": 1, "step_len": 2}, "more than max_len"),
    ("KVCache", CACHE, {"max_len": 4, "step_len": 2, "fp8": 1}, "not emulated"),
    ("KVCache", [("i8", []), ROWS], {"max_len": 4, "step_len": 2}, "int64"),
    ("Int4ToHalf", [PACKED, GAIN], {"axis": 2}, "axis is 2"),
    ("Int4ToHalf", [PACKED, GAIN, ROWS], {"axis": 1}, "not (2,)"),
    ("Int4ToHalf", [PACKED, ("f2", [2])], {"axis": 1}, "third input"),
    ("Int4ToHalf", [CODES, GAIN], {}, "uint8, not int8"),
    (FP8_CAST, [ROWS, SCALE], {"fp8Format": "E4M3"}, "F143 or F152"),
    (FP8_CAST, [("f4", [2]), SCALE], {}, "float32"),
    (FP8_CAST, [ROWS, ("i4", [])], {}, "not (1,)"),
    (FP8_MATMUL, [ROWS, ("f2", [8, 8]), SCALE, SCALE], {}, "right side is float16"),
    (FP8_MATMUL, [ROWS, ("u1", [4, 8]), SCALE, SCALE], {}, "do not match"),
    (FP8_MATMUL, [ROWS, CODES, SCALE, SCALE], {"__partials_type": "quarter"}, "'quarter'"),
    ("ReplicatedAllGather", [("?", [2])], {}, "bool"),
    ("ReplicatedAllGather", [ROWS], {"__collectiveReplicaGrouping": [4, 1, 3]}, "[4, 1, 3]"),
    ("ReplicatedAllReduce", [ROWS], {"__collectiveReplicaGrouping": [8, 1, 2]}, "4 replicas"),
    ("ReplicatedAllReduce", [ROWS], {"__collectiveOperator": 9}, "operator 9"),
    ("ReplicatedAllReduce", [SCALE], {"__collectiveOperator": 1}, "mean"),
    ("Det", [("f4", [2, 2])], {}, "no such op"),
    ("Add", [ROWS, ("f4", [2, 8])], {}, "type"),
    ("Add", [ROWS, ("f2", [3])], {}, "Incompatible dimensions"),
    ("Reshape", [ROWS, ("i8", [1])], {}, "no static shape"),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "cause"), REFUSED)
def test_a_refusal_names_the_node_and_the_cause(op_type, inputs, attributes, cause):
    named = {f"in{i}": spec for i, spec in enumerate(inputs)}
    domain = "" if onnx.defs.has(op_type) else "ai.graphcore"
    node = helper.make_node(op_type, named, ["y"], "block/7", domain=domain, **attributes)
    with pytest.raises(SdkError, match=f"^{op_type} node 'block/7': ") as raised:
        Model(model_of([node], named), SessionChoices("half", replicas=4))
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (b"\xff not a model", "not a valid ONNX model"),
        ("no/such/model.onnx", "not a valid ONNX model"),
        (model_of([], {"x": ROWS}, opset=17), "opset 17"),
        (model_of([], {"x": ("f2", ["batch"])}), "'x' has no static shape"),
        (model_of([], {"x": (helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16), [1])}), "bf"),
        (
            model_of([helper.make_node("Relu", ["x"], ["y"], "act", a=1)], {"x": ROWS}),
            "node .act.: Unrec",
        ),
    ],
    ids=["bytes", "file", "opset", "shape", "dtype", "attribute"],
)
def test_a_model_that_popart_would_not_load_is_refused(model, cause):
    with pytest.raises(SdkError, match=cause):
        Model(model, SessionChoices("half"))
