import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ipuverify import Case
from ipuverify.references.groupings import every_grouping
from ipuverify.strategies import cases, groupings, shapes, sizes
from ipuverify.suites.promises import promised

FLOATS = ["float32", "float16", "bfloat16"]
SHAPES = shapes(long=2500)
EXACT = {"distributions": ["distinct"], "stochastic": False}

# popxl's forms of each operator. The other front ends have one form, and ignore it.
CORE = ["core", "in_place", "scatter_gather"]
STRIDED = ["strided", "strided_identical_grad_inputs", "strided_scatter_gather"]
ALL_REDUCES = {
    "add": [*CORE, *STRIDED, "tensor_parallel", "identical_grad_inputs"],
    "mean": [*CORE, *STRIDED],
}
REDUCE_SCATTERS = {"add": ["core", "strided"], "mean": ["core", "strided"]}


def supported(verify, case):
    params = case.params
    strided = params.get("form") in STRIDED or params.get("mode") == "flat"
    if strided and verify.row.frontend == "popxl":
        return True
    return promised(verify, case, params["stride"], params["group_size"])


def reductions(operators, forms, default, **options):
    def shape(drawn):
        """addons' gather cannot drop padding."""
        even = drawn["form"] == "strided_scatter_gather"
        return shapes(rank=2).map(lambda rest: [drawn["group_size"], *rest]) if even else SHAPES

    return cases(
        groupings(),
        operator=st.sampled_from(operators),
        form=lambda drawn: st.sampled_from(forms.get(drawn["operator"], default)),
        shape=shape,
        **options,
    )


@pytest.mark.layer("all_reduce")
@pytest.mark.rows(dtype=FLOATS)
@given(case=reductions(["add", "mean", "square_add", "min", "max"], ALL_REDUCES, CORE))
def test_every_member_gets_its_groups_reduction(verify, case):
    assume(supported(verify, case))
    verify(case)


@pytest.mark.layer("all_reduce")
@pytest.mark.rows(dtype="int32")
@given(case=reductions(["add", "square_add", "min", "max"], ALL_REDUCES, CORE))
def test_integers_are_reduced_exactly(verify, case):
    assume(supported(verify, case))
    verify(case)


@pytest.mark.layer("all_reduce")
@pytest.mark.rows(frontend=["popxl", "torch"], dtype="bool")
@given(case=reductions(["and", "or"], {}, ["core", "in_place"], **EXACT))
def test_truth_values_are_reduced_exactly(verify, case):
    assume(supported(verify, case))
    verify(case)


@pytest.mark.layer("all_reduce")
@pytest.mark.rows(frontend="torch", dtype=["float32", "int32"])
@given(case=cases(groupings(), shape=shapes(), operator="mul", distributions=["normal"]))
def test_gloo_multiplies(verify, case):
    """popxl does not: see the findings."""
    assume(supported(verify, case))
    verify(case)


@pytest.mark.layer("all_reduce")
@pytest.mark.rows(frontend="popxl", dtype="int32")
def test_every_grouping_sums_its_own_members(verify):
    groups = every_grouping(verify.profile.replicas)
    sums = (Case(grouping | {"shape": [3], "operator": "add"}) for grouping in groups)
    verify.each(case for case in sums if supported(verify, case))


@pytest.mark.layer("reduce_scatter")
@pytest.mark.rows(dtype=FLOATS)
@given(case=reductions(["add", "mean", "square_add"], REDUCE_SCATTERS, ["core"]))
def test_each_member_gets_its_run_of_the_reduction(verify, case):
    assume(supported(verify, case))
    verify(case)


@pytest.mark.layer("reduce_scatter")
@pytest.mark.rows(dtype="int32")
@given(case=reductions(["add", "min", "max"], REDUCE_SCATTERS, ["core"]))
def test_each_member_gets_its_run_of_the_integers(verify, case):
    assume(supported(verify, case))
    verify(case)


def gather_axes(drawn):
    """Only "concat" honours an axis: see the findings."""
    return st.integers(0, len(drawn["shape"]) - 1) if drawn["mode"] == "concat" else 0


MODES = st.sampled_from(["concat", "new_axis", "auto", "flat"])


@pytest.mark.layer("all_gather")
@given(case=cases(groupings(), shape=SHAPES, mode=MODES, axis=gather_axes, **EXACT))
def test_every_member_gets_its_groups_tensors_in_order(verify, case):
    assume(supported(verify, case))
    verify(case)


@st.composite
def slices(draw):
    grouping, shape = draw(groupings()), draw(shapes(length=3))
    axis = draw(sizes(len(shape))) - 1
    # A part of length 1 is dropped, which on a later axis of three spoils the order.
    part = shape[axis] + (axis > 0 and len(shape) == 3)
    shape = [*shape[:axis], part * grouping["group_size"], *shape[axis + 1 :]]
    return grouping | {"shape": shape, "axis": axis}


@pytest.mark.layer("replicated_slice")
@given(case=cases(slices(), **EXACT))
def test_each_member_keeps_its_own_slice(verify, case):
    assume(supported(verify, case))
    verify(case)
