"""The layers tell a wrong graph from a right one, and quantising from computing."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ipuverify import Case
from ipuverify._budget import Tolerances
from ipuverify._device.graphs.poprt.builder import Graph
from ipuverify._engine.check import Check, limits_for
from ipuverify._layers import find_layer
from ipuverify._record.attempt import attempt
from ipuverify._spec.case import Row
from ipuverify._targets import open_target
from ipuverify.references.poprt import int4_to_half, quantise_int4

MLP = {"shards": 2, "tokens": 8, "hidden": 64, "intermediate": 96}
FP8_MLP = MLP | {"scale": -1}
PRODUCT = {"tokens": 8, "hidden": 64, "columns": 16, "w_format": "F143", "w_scale": -1}
CACHE = {"slots": 4, "step_length": 1, "steps": 6, "period": 3, "width": 4, "axis": 1}


@contextlib.contextmanager
def checking(name, params):
    layer = find_layer(name, "ipuverify")
    row = Row(layer, "poprt", "float16", layer.partials[0])
    with contextlib.closing(open_target("emulator")) as target:
        yield Check(row, Case(params), target, limits_for(row, target, Tolerances.load()))


def entry_of(name, params):
    with checking(name, params) as check:
        return attempt(check, "test").entry


def attribute(**changes):
    return lambda graph, inputs, attributes: (inputs, attributes | changes)


def constant(index, value, dtype):
    def change(graph, inputs, attributes):
        return [*inputs[:index], graph.constant(value, dtype), *inputs[index + 1 :]], attributes

    return change


@pytest.mark.parametrize(
    ("name", "params", "op_type", "change"),
    [
        ("norm_ce", {"tokens": 4, "hidden": 64, "eps": 1e-5}, "NormCE", attribute(epsilon=0.02)),
        ("kv_cache", CACHE, "KVCache", constant(0, 0, "int32")),
        ("fp8_cast", {"fp8_format": "F143", "scale": 1}, "CastTo", constant(1, [-1], "int32")),
        ("fp8_weight_matmul", PRODUCT, "FP8MatMul", attribute(fp8FormatRHS="F152")),
        ("int4_mlp", MLP, "ReplicatedAllReduce", attribute(__collectiveOperator=1)),
        ("fp8_weight_mlp", FP8_MLP, "FP8MatMul", constant(3, [1], "int32")),
        ("fp8_mlp", FP8_MLP, "CastTo", attribute(fp8Format="F152")),
    ],
)
def test_one_wrong_setting_fails_the_layer(monkeypatch, name, params, op_type, change):
    assert entry_of(name, params).status == "pass"
    real = Graph.customOp

    def changed(graph, op, version, domain, inputs, attributes):
        if op.startswith(op_type):
            inputs, attributes = change(graph, inputs, attributes)
        return real(graph, op, version, domain, inputs, attributes)

    monkeypatch.setattr(Graph, "customOp", changed)
    assert entry_of(name, params).status == "fail"


def test_coarser_codes_have_a_larger_quantisation_error_and_still_pass():
    entries = [
        entry_of("fp8_weight_matmul", PRODUCT),
        entry_of("fp8_weight_mlp", FP8_MLP),
        entry_of("fp8_mlp", FP8_MLP),
        entry_of("int4_mlp", MLP),
    ]
    errors = [entry.notes["quantisation_error"] for entry in entries]
    assert 0 < errors[0] < errors[1] < errors[2] < errors[3] < 1
    assert {entry.status for entry in entries} == {"pass"}


def test_weights_that_int4_can_hold_come_back_unchanged():
    weight = torch.tensor([[7, -7, 1, -1], [-14, 2, 0, 6], [0, 0, 0, 0]]).half()
    assert torch.equal(int4_to_half(*quantise_int4(weight), axis=1).T, weight)


def test_the_example_in_the_manual_passes(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "poprt.md").read_text(encoding="utf-8")
    (tmp_path / "scaled.py").write_text(re.search(r"```python\n(.*?)```", manual, re.S)[1])
    command = [sys.executable, "-m", "pytest", "scaled.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "2 passed" in done.stdout


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("rms_norm", {"tokens": 4, "hidden": 64, "eps": 1e-5}),
        ("gated_mlp", MLP),
        ("int4_mlp", MLP),
        ("fp8_weight_mlp", FP8_MLP),
        ("fp8_mlp", FP8_MLP),
    ],
)
def test_the_graph_gives_every_stage_by_which_a_failure_is_located(name, params):
    with checking(name, params) as check:
        stages = [stage.name for stage in check.row.layer.stages]
        comparisons = list(check.compare_stages(check.execute(*stages)[0]))
    assert {each.name: each.verdict.status for each in comparisons} == dict.fromkeys(stages, "pass")
