import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipuverify import Case
from ipuverify.strategies import cases, meshes, multiples, sizes, sometimes, widths

ACTIVATIONS = ["gated_silu", "gelu", "relu"]


@pytest.mark.layer("gated_mlp", "gated_mlp_gradient", "row_parallel_linear")
@given(
    case=cases(
        meshes(),
        tokens=sizes(12),
        intermediate=multiples("shards"),
        hidden=sometimes("intermediate", otherwise=widths()),
    )
)
def test_sharding_does_not_change_the_mlp(verify, case):
    verify(case)


MLPS = {"tokens": sizes(6), "intermediate": multiples("shards"), "hidden": sizes(64)}


@pytest.mark.layer("gated_mlp")
@pytest.mark.rows(partials="float32")
@given(case=cases(meshes(), **MLPS, activation=st.sampled_from(["gelu", "gelu_tanh"])))
def test_either_gelu_can_gate_the_mlp(verify, case):
    verify(case)


@pytest.mark.layer("plain_mlp")
@given(case=cases(meshes(), **MLPS, activation=st.sampled_from(["gelu", "gelu_tanh", "relu"])))
def test_sharding_does_not_change_an_mlp_with_biases(verify, case):
    verify(case)


@pytest.mark.layer("row_parallel_linear")
@given(case=cases(shards=1, tokens=sizes(12), intermediate=sizes(4096), hidden=sizes(48)))
def test_a_long_matmul_by_itself(verify, case):
    """In a sharded layer, the other roundings can hide how a matmul accumulates."""
    verify(case)


@pytest.mark.layer("activation")
@given(case=cases(activation=st.sampled_from(ACTIVATIONS), tokens=sizes(12), hidden=widths()))
def test_each_activation_is_its_formula(verify, case):
    verify(case)


@pytest.mark.layer("activation")
def test_each_activation_on_every_float16_number_below_32768(verify):
    sweep = {"tokens": 60, "hidden": 1024, "sweep": True}
    verify.each(Case(sweep | {"activation": name}) for name in ACTIVATIONS)
