import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ipuverify.strategies import cases, divisors, epsilons, meshes, multiples, sizes, widths
from ipuverify.suites.promises import promised

SIZES = {"tokens": sizes(8), "intermediate": multiples("shards"), "eps": epsilons()}
ONE_D = meshes(data_parallel=4, shards=16, hidden_shards=1)
TWO_D = meshes(data_parallel=4, shards=4, hidden_shards=4)
ACTIVATIONS = st.sampled_from(["gated_silu", "gated_gelu", "gelu", "relu"])


def rts_factors(drawn):
    """None keeps whole weights on each replica, which is all that a lone replica can do."""
    alone = drawn["data_parallel"] * drawn["shards"] * drawn["hidden_shards"] == 1
    return None if alone else divisors("data_parallel")(drawn) | st.none()


@pytest.mark.layer("llama_block", "llama_block_gradient")
@given(
    case=cases(ONE_D | TWO_D, shard_over=rts_factors, hidden=multiples("hidden_shards"), **SIZES)
)
def test_tensor_parallelism_and_rts_do_not_change_the_block(verify, case):
    inner, factor = case.params["hidden_shards"], case.params["shard_over"] or 1
    # The copies of the gain, and of the MLP's weights, lie so far apart.
    for stride in (inner, inner * case.params["shards"]):
        assume(promised(verify, case, stride, factor))
    verify(case)


@pytest.mark.layer("residual")
@given(case=cases(meshes(data_parallel=2, shards=2), tokens=sizes(8), hidden=sizes(96)))
def test_a_residual_sum_rounds_once(verify, case):
    verify(case)


@pytest.mark.layer("fused_layer_norm_mlp")
@given(case=cases(meshes(), hidden=widths(), transposed=st.booleans(), **SIZES))
def test_the_fused_layer_norm_and_mlp_is_its_formula(verify, case):
    verify(case)


@pytest.mark.layer("fused_rms_norm_mlp")
@given(
    case=cases(
        meshes(),
        hidden=widths(),
        transposed=st.booleans(),
        biased=st.booleans(),
        activation=ACTIVATIONS,
        **SIZES,
    )
)
def test_the_fused_rms_norm_and_gated_mlp_is_its_formula(verify, case):
    verify(case)
