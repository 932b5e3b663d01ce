"""int4 and fp8. Encodings are compared exactly; records give the error of quantising apart."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipuverify import Case
from ipuverify.strategies import cases, meshes, multiples, sizes, widths

FORMATS = st.sampled_from(["F143", "F152"])
SCALES = st.integers(-4, 4)
MESHES = meshes(data_parallel=2, shards=8)
PRODUCT = {"tokens": sizes(12), "hidden": widths(), "columns": sizes(48)}
WEIGHT = {"w_format": FORMATS, "w_scale": SCALES}
MLP = {"tokens": sizes(12), "hidden": widths(), "intermediate": multiples("shards")}
# The IPU Model's casts give NaN on overflow, where an IPU's clamp.
clamping = pytest.mark.rows(target=["emulator", "ipu_hw"])


@pytest.mark.layer("int4_to_half")
def test_every_int4_code_in_both_nibbles(verify):
    verify.each(Case({"rows": 8, "columns": 32, "axis": a, "every_code": True}) for a in (0, 1))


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
@given(case=cases(**PRODUCT, **WEIGHT, x_format=FORMATS, x_scale=SCALES, stochastic=False))
def test_a_product_of_two_fp8_operands(verify, case):
    verify(case)


@pytest.mark.layer("fp8_weight_matmul")
@given(case=cases(**PRODUCT, **WEIGHT))
def test_a_product_of_float16_and_an_fp8_weight(verify, case):
    verify(case)


def _pairs(drawn):
    """A byte holds two neighbouring inputs, so every shard needs an even number of them."""
    return multiples("shards", of=widths(48, long=512))(drawn).map(lambda pairs: 2 * pairs)


@pytest.mark.layer("int4_mlp")
@given(
    case=cases(
        MESHES, tokens=sizes(12), hidden=widths(48, 512).map(lambda n: 2 * n), intermediate=_pairs
    )
)
def test_the_mlp_with_int4_weights(verify, case):
    verify(case)


@pytest.mark.layer("fp8_weight_mlp")
@given(case=cases(MESHES, **MLP, scale=st.integers(-4, 0)))
def test_the_mlp_with_fp8_weights(verify, case):
    verify(case)


@clamping
@pytest.mark.layer("fp8_mlp")
@given(case=cases(MESHES, **MLP, scale=st.integers(-4, 0), stochastic=False))
def test_the_mlp_with_fp8_weights_and_activations(verify, case):
    verify(case)
