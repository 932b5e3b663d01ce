"""PopTransformer's custom ops. Its RMS norm, MLP and collectives share the popxl suites."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ipuverify import Case
from ipuverify.strategies import cases, epsilons, groupings, meshes, shapes, sizes, widths
from ipuverify.suites.promises import on_real_chips, promised

REPLICAS = meshes(data_parallel=2)
NORM_WIDTHS = widths(32, long=256).map(lambda quarter: 4 * quarter)


@on_real_chips
@pytest.mark.layer("norm_ce")
@given(case=cases(REPLICAS, tokens=1, hidden=NORM_WIDTHS, eps=epsilons()))
def test_norm_ce_of_one_row(verify, case):
    verify(case)


@on_real_chips
@pytest.mark.layer("norm_ce")
@given(case=cases(REPLICAS, tokens=st.integers(2, 12), hidden=NORM_WIDTHS, eps=epsilons()))
def test_norm_ce_of_many_rows(verify, case):
    verify(case)


@on_real_chips
@pytest.mark.layer("norm_ce")
def test_norm_ce_keeps_a_lone_row_accurate_under_an_offset(verify):
    verify.each(Case({"tokens": 1, "hidden": 1024, "eps": 1e-5}, "offset", n) for n in range(4))


@on_real_chips
@pytest.mark.layer("norm_ce")
@pytest.mark.finding("NormCE squares a rounded mean when there are two rows or more")
def test_norm_ce_of_a_row_does_not_depend_on_the_batch(verify):
    verify(Case({"tokens": 8, "hidden": 1024, "eps": 1e-5, "as_if_alone": True}, "offset"))


@pytest.mark.layer("softmax_v3")
@given(case=cases(REPLICAS, tokens=sizes(12), hidden=widths(), stable=st.booleans()))
def test_softmax_with_and_without_the_row_maximum(verify, case):
    verify(case)


@pytest.mark.layer("softmax_v3")
@given(case=cases(tokens=12, hidden=sizes(7), stable=True, distributions=["near_overflow"]))
def test_softmax_of_short_rows_that_lie_far_from_zero(verify, case):
    verify(case)


@pytest.mark.layer("remap")
@given(
    case=cases(
        REPLICAS,
        tokens=sizes(12),
        hidden=widths(),
        after_matmul=st.booleans(),
        distributions=["distinct"],
    )
)
def test_remap_changes_no_value(verify, case):
    verify(case)


@on_real_chips
@pytest.mark.layer("kv_cache")
@given(
    case=cases(
        REPLICAS,
        slots=sizes(8),
        step_length=lambda drawn: sizes(min(3, drawn["slots"])),
        steps=sizes(12),
        period=sizes(12),
        axis=st.integers(0, 3),
        width=sizes(8),
        distributions=["distinct"],
    )
)
def test_the_kv_cache_holds_the_newest_entries_since_its_reset(verify, case):
    verify(case)


@on_real_chips
@pytest.mark.layer("kv_cache")
def test_the_kv_cache_overflows_and_then_starts_afresh(verify):
    sizes = {"slots": 4, "step_length": 1, "steps": 20, "period": 11, "width": 4}
    verify.each(Case(sizes | {"axis": axis}, "distinct") for axis in range(4))


@pytest.mark.layer("gated_mlp")
@pytest.mark.rows(frontend="poprt")
def test_zeros_pad_an_mlp_that_the_shards_do_not_divide(verify):
    verify.each(
        Case({"shards": shards, "tokens": 3, "hidden": 24, "intermediate": intermediate})
        for shards, intermediate in [(2, 33), (4, 3), (4, 70), (8, 50)]
    )


@pytest.mark.layer("all_reduce")
@pytest.mark.rows(frontend="poprt", dtype=["float32", "int32"])
@given(case=cases(groupings(), shape=shapes(), operator="mul", distributions=["normal"]))
def test_an_onnx_all_reduce_multiplies(verify, case):
    assume(promised(verify, case, case.params["stride"], case.params["group_size"]))
    verify(case)


@pytest.mark.layer("all_gather")
@pytest.mark.rows(frontend="poprt", dtype="float16")
def test_a_flat_gather_can_be_rearranged_along_any_axis(verify):
    gather = {"replicas": 8, "stride": 2, "group_size": 4, "shape": [2, 3]}
    verify.each(
        Case(gather | {"mode": mode, "axis": axis}, "distinct")
        for mode in ("concat", "new_axis")
        for axis in (-1, 1)
    )
