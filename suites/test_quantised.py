"""int4 and fp8. Encodings are compared exactly; records give the error of quantising apart."""

from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipuverify import Case
from ipuverify.strategies import cases, meshes, multiples, sizes, widths
from ipuverify.suites.promises import on_real_chips

FORMATS = st.sampled_from(["F143", "F152"])
SCALES = st.integers(-4, 4)
MESHES = meshes(data_parallel=2, shards=8)
PRODUCT = {"tokens": sizes(12), "hidden": widths(), "columns": sizes(48)}
WEIGHT = {"w_format": FORMATS, "w_scale": SCALES}
# Long contractions are the plain MLP's to cover.
WIDTHS = widths(64, long=256)
MLP = {"tokens": sizes(8), "hidden": WIDTHS, "intermediate": multiples("shards", of=WIDTHS)}
nearest = partial(cases, stochastic=False)
# The IPU Model's casts give NaN on overflow, where an IPU's clamp.
clamping = pytest.mark.rows(target=["emulator", "ipu_hw"])


@on_real_chips
@pytest.mark.layer("int4_to_half")
def test_every_int4_code_in_both_nibbles(verify):
    verify.each(Case({"rows": 8, "columns": 32, "axis": a, "every_code": True}) for a in (0, 1))


@on_real_chips
@pytest.mark.layer("int4_to_half")
@given(case=cases(rows=sizes(48), columns=sizes(48), axis=st.integers(0, 1)))
def test_int4_is_unpacked_and_scaled_along_either_axis(verify, case):
    verify(case)


@clamping
@pytest.mark.layer("fp8_cast")
def test_every_float16_value_gets_the_nearest_fp8_code(verify):
    verify.each(
        Case({"fp8_format": fp8_format, "scale": scale})
        for fp8_format in ("F143", "F152")
        for scale in (0, -1, 1, -13, 9, -31, 31)
    )


@pytest.mark.layer("fp8_matmul")
@given(case=nearest(**PRODUCT, **WEIGHT, x_format=FORMATS, x_scale=SCALES))
def test_a_product_of_two_fp8_operands(verify, case):
    verify(case)


@pytest.mark.layer("fp8_weight_matmul")
@given(case=nearest(**PRODUCT, **WEIGHT))
def test_a_product_of_float16_and_an_fp8_weight(verify, case):
    verify(case)


def _even(case):
    """A byte holds the weights of two neighbouring inputs, so each shard needs an even number."""
    steps = {"hidden": 2, "intermediate": 2 * case.params["shards"]}
    sizes = {name: case.params[name] + case.params[name] % step for name, step in steps.items()}
    return replace(case, params=case.params | sizes)


@on_real_chips
@pytest.mark.layer("int4_mlp")
@given(case=nearest(MESHES, **MLP).map(_even))
def test_the_mlp_with_int4_weights(verify, case):
    verify(case)


@pytest.mark.layer("fp8_weight_mlp")
@given(case=nearest(MESHES, **MLP, scale=st.integers(-4, 0)))
def test_the_mlp_with_fp8_weights(verify, case):
    verify(case)


@clamping
@pytest.mark.layer("fp8_mlp")
@given(case=nearest(MESHES, **MLP, scale=st.integers(-4, 0)))
def test_the_mlp_with_fp8_weights_and_activations(verify, case):
    verify(case)
