import pkgutil
from dataclasses import replace

import pytest

from ipuverify._diagnosis.cases import diagnosis
from ipuverify._diagnosis.stages import diagnose
from ipuverify._errors import DeviceError
from ipuverify._record.attempt import attempt

MLP = {"tokens": 4, "hidden": 16, "intermediate": 36}


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_one_shards_weights_are_found_at_their_stage_and_replicas(broken, rounding):
    mesh = {"data_parallel": 2, "shards": 9, "rounding": rounding}
    with broken("last_shard_repeats_the_first", "gated_mlp", **MLP, **mesh) as check:
        found = diagnose(check, check.run())
    assert (found.stage, found.replicas) == ("up_proj", [8, 17])
    assert found.symptoms == ["one shard's columns: only columns 32 to 35, shard 8 of 9"]


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_a_replica_that_is_alone_in_being_wrong_is_named(broken, rounding):
    with broken(
        "one_replica_misses_a_share", "gated_mlp", "float16", "normal", rounding, **MLP, shards=6
    ) as check:
        found = diagnose(check, check.run())
    assert (found.stage, found.replicas) == ("y", [5])
    assert found.symptoms == ["replicas disagree: 5 of 6 copies are within the budget"]


def test_a_stage_is_not_blamed_for_its_inputs(broken):
    with broken("gate_and_up_exchanged", "gated_mlp", **MLP, shards=2) as check:
        stages = check.compare_stages(check.execute(*(s.name for s in check.row.layer.stages))[0])
        assert [each.name for each in stages if not each.verdict.ok] == ["gate_proj", "up_proj"]
        assert diagnose(check, check.run()).stage == "gate_proj"


def test_a_builder_that_gives_no_stages_has_none_blamed(broken, monkeypatch):
    with broken("gate_and_up_exchanged", "gated_mlp", **MLP, shards=2) as check:
        run = pkgutil.resolve_name("ipuverify._device.graphs.modules:LayerCall.run")

        def output_alone(*args):
            stages, loader = run(*args)
            return stages["y"], loader

        monkeypatch.setattr("ipuverify._device.graphs.modules.LayerCall.run", output_alone)
        assert diagnose(check, check.run()).lines == ["where: replicas 0-1 of 2"]


def test_each_gradient_is_described_by_itself(broken):
    with broken("gradient_summed_twice", "gated_mlp_gradient", **MLP, shards=4) as check:
        found = diagnose(check, check.run())
    assert found.stage is None and found.replicas == [0, 1, 2, 3]
    gain = "a constant gain of 4, which equals `shards`"
    assert found.symptoms == [f"in d_{name}, {gain}" for name in ("x", "gate", "up", "down")]


def test_a_failure_says_what_where_how_much_by_which_rule_and_how_to_rerun(broken):
    with broken("sum_over_every_replica", "gated_mlp", **MLP, shards=2, data_parallel=2) as check:
        tried = attempt(check, "test")
        tried.explain()
    tried.entry.rerun = "pytest"
    first, *rest = tried.entry.explanation.splitlines()
    assert first.startswith("gated_mlp-popxl-float16") and "of 128 elements are outside" in first
    labels = [line.split(":")[0] for line in rest]
    assert labels[:6] == ["  over", "  worst", "  rule", "  op", "  line", "  reference"]
    assert labels[-3:] == ["  where", "  looks", "  rerun"] and "op: all_reduce" in rest[3]


def test_a_device_lost_while_diagnosing_does_not_hide_the_failure(broken, monkeypatch):
    def lost(*args):
        raise DeviceError("the worker died")

    with broken("gate_and_up_exchanged", "gated_mlp", **MLP, shards=2) as check:
        tried = attempt(check, "test")
        monkeypatch.setattr(check.target, "run", lost)
        tried.explain()
    assert tried.entry.status == "fail" and tried.failure_file()
    assert "the worker died" in tried.entry.diagnosis[0]


def test_on_the_emulator_a_wrong_weight_is_named_without_any_stage(broken):
    mesh = {"data_parallel": 2, "shards": 9}
    with broken("last_shard_repeats_the_first", "gated_mlp", **MLP, **mesh) as check:
        layer = replace(check.row.layer, stages=())
        check = replace(check, row=replace(check.row, layer=layer))
        lines = diagnosis(check, check.run())
    assert lines[0].startswith("op: the variable `") and "up.weight" in lines[0]
    assert "where: replicas 8 17 of 18" in lines


def test_a_gradient_is_located_though_its_layer_has_no_stages(broken):
    with broken("gradient_summed_twice", "gated_mlp_gradient", **MLP, shards=4) as check:
        lines = diagnosis(check, check.run())
    assert (
        lines[0].startswith("op: the gradient of all_reduce_tp at ") and "training.py" in lines[0]
    )
    assert "looks: a constant gain of 4, which equals `shards`" in lines


def test_a_stage_from_inside_a_module_leaves_the_rest_of_the_diagnosis(broken, monkeypatch):
    with broken("gate_and_up_exchanged", "gated_mlp", **MLP, shards=2) as check:
        run = pkgutil.resolve_name("ipuverify._device.graphs.modules:LayerCall.run")
        popxl = pkgutil.resolve_name("popxl")

        def with_an_inner_tensor(*args):
            stages, loader = run(*args)
            inner = popxl.gcg().ir.create_graph(lambda x: x + x, stages["y"]).outputs[0]
            return {"y": stages["y"], "up_proj": inner}, loader

        monkeypatch.setattr("ipuverify._device.graphs.modules.LayerCall.run", with_an_inner_tensor)
        stage, where = diagnose(check, check.run()).lines
    assert stage.startswith("stage: not found, as asking") and where == "where: replicas 0-1 of 2"
