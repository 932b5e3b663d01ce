import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ipuverify.strategies import cases, divisors, meshes, multiples, sizes
from ipuverify.suites.promises import promised


@pytest.mark.layer("adam_steps")
@given(
    case=cases(
        meshes(data_parallel=8, shards=4).filter(lambda mesh: mesh["data_parallel"] > 1),
        shard_over=divisors("data_parallel"),
        state_shard_over=divisors("data_parallel"),
        tokens=sizes(4),
        hidden=sizes(24),
        intermediate=multiples("shards", of=sizes(24)),
        steps=st.integers(3, 4),
        warm_up=st.sampled_from([1, 2, 0]),
        low=1e-3,
        high=st.sampled_from([1e-2, 5e-2]),
        betas=st.sampled_from([[0.9, 0.999], [0.9, 0.95], [0.8, 0.98]]),
        eps=st.sampled_from([1e-8, 1e-5, 1e-3]),
        weight_decay=st.sampled_from([0.1, 0.01, 0.0]),
    )
)
def test_each_sharded_step_of_adam_is_that_of_the_whole_model(verify, case):
    for factor in ("shard_over", "state_shard_over"):
        assume(promised(verify, case, case.params["shards"], case.params[factor]))
    verify(case)
