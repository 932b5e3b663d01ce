import pytest
from hypothesis import given

from ipuverify.strategies import cases, epsilons, meshes, sizes, widths


@pytest.mark.layer("rms_norm")
@given(case=cases(meshes(), tokens=sizes(12), hidden=widths(), eps=epsilons()))
def test_every_replica_has_the_rms_norm_of_its_rows(verify, case):
    verify(case)
