import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipuverify.strategies import cases, epsilons, meshes, multiples, sizes, sometimes, widths

ROWS = {"tokens": sizes(12), "eps": epsilons()}
HIDDEN = sometimes("tokens", otherwise=widths())


@pytest.mark.layer("rms_norm", "rms_norm_gradient", "gemma_norm")
@given(case=cases(meshes(), **ROWS, hidden=HIDDEN))
def test_every_replica_has_the_rms_norm_of_its_rows(verify, case):
    verify(case)


def layer_norms(hidden):
    """Only the stable variance is promised on rows that lie far from zero."""
    usual = cases(meshes(), **ROWS, hidden=hidden, stable=st.booleans())
    offset = cases(meshes(), **ROWS, hidden=hidden, stable=True, distributions=["offset"])
    return sizes(8).flatmap(lambda pick: usual if pick < 8 else offset)


@pytest.mark.layer("layer_norm", "layer_norm_gradient")
@given(case=layer_norms(HIDDEN))
def test_every_replica_has_the_layer_norm_of_its_rows(verify, case):
    verify(case)


@pytest.mark.layer("distributed_layer_norm", "distributed_layer_norm_gradient")
@given(case=layer_norms(multiples("shards")))
def test_sharding_the_hidden_axis_does_not_change_the_layer_norm(verify, case):
    verify(case)
