import pytest
from hypothesis import given

from ipuverify.strategies import cases, meshes, multiples, sizes, sometimes, widths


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
