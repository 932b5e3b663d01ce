import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipuverify.strategies import cases, meshes, sizes


def vocabularies(drawn):
    """Most need padding, and some leave whole shards with nothing else."""
    return sizes(24 * drawn["shards"]).map(lambda size: size + 1)


TOKENS = {"tokens": sizes(8), "vocab": vocabularies}


@pytest.mark.layer("embedding")
@given(case=cases(meshes(), **TOKENS, hidden=sizes(16), distributions=["distinct"]))
def test_a_sharded_embedding_gives_each_token_its_own_row(verify, case):
    verify(case)


@pytest.mark.layer("embedding_gradient")
@given(case=cases(meshes(), **TOKENS, hidden=sizes(16)))
def test_each_row_gets_the_gradients_of_the_tokens_that_read_it(verify, case):
    verify(case)


@pytest.mark.layer("lm_head")
@given(
    case=cases(
        meshes(), tokens=sizes(4), vocab=vocabularies, hidden=sizes(64), biased=st.booleans()
    )
)
def test_a_sharded_head_gives_the_logits_of_the_real_tokens(verify, case):
    verify(case)


@pytest.mark.layer("cross_entropy", "cross_entropy_gradient")
@given(case=cases(meshes(), **TOKENS))
def test_neither_padding_nor_ignored_labels_count_in_the_loss(verify, case):
    verify(case)
