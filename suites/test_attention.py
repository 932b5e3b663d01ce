import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipuverify.strategies import cases, epsilons, meshes, multiples, sizes
from ipuverify.suites.promises import on_real_chips

BASES = st.sampled_from([1e4, 5e5, 100.0])
STYLES = st.sampled_from(["halves", "pairs"])


def rotary_dims(drawn):
    """The whole head, or its first pairs."""
    return st.just(drawn["head_size"]) | sizes(drawn["head_size"] // 2).map(lambda n: 2 * n)


def query_heads(drawn):
    """Each key head is read by one to three."""
    return sizes(3).map(lambda readers: readers * drawn["kv_heads"])


def any_key_heads(drawn):
    """Those that the shards divide, or a few, which must be padded or repeated."""
    return multiples("shards", of=sizes(4))(drawn) | sizes(4)


LLAMA = {
    "hidden": sizes(40),
    "kv_heads": any_key_heads,
    "heads": query_heads,
    "head_size": st.sampled_from([8, 4, 6, 2]),
    "rotary": STYLES,
    "rotary_dim": rotary_dims,
    "base": BASES,
    "window": st.none() | st.integers(2, 4),
}
FAMILIES = LLAMA | {
    "rotary": st.sampled_from(["halves", "pairs", "none"]),
    "start": st.sampled_from([0, 1000, 32700]),
    "scale": st.sampled_from([None, None, 0.11, 0.5]),
    "causal": st.sampled_from([True, True, True, False]),
    "biases": st.sampled_from(["none", "qkv", "all"]),
    "head_norm": st.booleans(),
    "eps": epsilons(),
}


@pytest.mark.layer("rotary")
@given(
    case=cases(
        meshes(),
        tokens=sizes(8),
        heads=multiples("shards", of=sizes(4)),
        head_size=st.sampled_from([8, 64, 2, 20]),
        rotary=STYLES,
        rotary_dim=rotary_dims,
        base=BASES,
        last=st.sampled_from([16, 32768, 500, 4096]),
    )
)
def test_each_pair_turns_by_the_angle_of_its_position(verify, case):
    verify(case)


@pytest.mark.layer("attention")
@given(case=cases(meshes(), tokens=sizes(8), **FAMILIES))
def test_sharding_the_heads_does_not_change_attention(verify, case):
    verify(case)


@pytest.mark.layer("attention")
@pytest.mark.rows(dtype="float32")
@given(case=cases(shards=1, tokens=sizes(6), peak=256, distributions=["near_overflow"], **LLAMA))
def test_the_mask_and_the_softmax_hold_on_very_large_scores(verify, case):
    """Scores of 10,000 and more, which only float32 holds finely enough to be judged."""
    verify(case)


@pytest.mark.layer("attention_gradient")
@given(
    case=cases(
        meshes(data_parallel=3, shards=6),
        tokens=st.integers(2, 5),
        # A saturated softmax has no gradient to judge, and nor have tokens that are all alike.
        peak=3,
        distributions=[
            "normal",
            "same_sign",
            "outliers",
            "unequal_shards",
            "near_epsilon",
            "near_overflow",
        ],
        **LLAMA | {"kv_heads": multiples("shards", of=sizes(4))},
    )
)
def test_sharding_the_heads_does_not_change_the_gradients(verify, case):
    verify(case)


def cache_slots(drawn):
    """Just enough for the sequence, or some that are never written."""
    return st.sampled_from([0, 1, 5]).map(lambda spare: drawn["steps"] * drawn["tokens"] + spare)


DECODING = cases(
    meshes(data_parallel=2, shards=6),
    steps=st.integers(2, 4),
    tokens=st.sampled_from([1, 1, 2, 3]),
    slots=cache_slots,
    **LLAMA,
)


@pytest.mark.layer("cached_attention")
@pytest.mark.rows(frontend=["popxl", "torch"])
@given(case=DECODING)
def test_decoding_with_a_cache_equals_one_full_pass(verify, case):
    verify(case)


@on_real_chips
@pytest.mark.layer("cached_attention")
@pytest.mark.rows(frontend="poprt")
@given(case=DECODING)
def test_decoding_with_the_kv_cache_op_equals_one_full_pass(verify, case):
    verify(case)


@pytest.mark.layer("llama_layer")
@given(
    case=cases(
        meshes(data_parallel=2, shards=16),
        tokens=sizes(5),
        intermediate=multiples("shards", of=sizes(48)),
        eps=epsilons(),
        **LLAMA,
    )
)
def test_sharding_does_not_change_a_whole_decoder_layer(verify, case):
    verify(case)
