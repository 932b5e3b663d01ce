"""The fp8 casts against ml_dtypes, and against what the tests of poplibs and popxl expect."""

import ml_dtypes
import numpy as np
import pytest
import torch

from ipuverify._device.graphs.poprt import ops
from ipuverify.references.poprt import to_fp8

FORMATS = {"F143": ml_dtypes.float8_e4m3fnuz, "F152": ml_dtypes.float8_e5m2fnuz}
EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)
NAN = 0x80


def poprt_cast(run, x, fp8_format, scale, **options):
    def cast(graph, x):
        return ops.fp8_cast(graph, x, fp8_format=fp8_format, scale=scale)

    return run(cast, x, **options)


def popxl_cast(x, fp8_format, log2_scale, device="ipu_hw"):
    """On the IPU Model overflow gives NaN, as it does under NaN-on-overflow."""
    import popxl

    ir = popxl.Ir()
    with ir.main_graph:
        dtype = {"F143": popxl.float8_143, "F152": popxl.float8_152}[fp8_format]
        scale = popxl.constant(log2_scale, popxl.int32)
        codes = popxl.ops.pow2scale_cast_to_fp8(popxl.variable(x), scale, dtype)
        stream = popxl.d2h_stream(codes.shape, dtype)
        popxl.ops.host_store(stream, codes)
    with popxl.Session(ir, device) as session:
        return session.run()[stream].view(np.uint8)


@pytest.mark.parametrize("scale", [0, -1, 5, -13, 31, -31])
@pytest.mark.parametrize("fp8_format", FORMATS)
def test_every_float16_value_agrees_with_ml_dtypes(run, fp8_format, scale):
    with np.errstate(invalid="ignore"):
        scaled = EVERY_HALF.astype(np.float32) * np.float32(2.0**-scale)
        theirs = scaled.astype(FORMATS[fp8_format]).view(np.uint8)
    np.testing.assert_array_equal(popxl_cast(EVERY_HALF, fp8_format, -scale, "ipu_model"), theirs)
    # ml_dtypes knows only NaN on overflow. An IPU gives the largest code of the same sign.
    overflowed = np.isfinite(scaled) & (theirs == NAN)
    clamped = np.where(overflowed, np.where(scaled < 0, 0xFF, 0x7F), theirs)
    np.testing.assert_array_equal(poprt_cast(run, EVERY_HALF, fp8_format, scale), clamped)
    np.testing.assert_array_equal(popxl_cast(EVERY_HALF, fp8_format, -scale), clamped)
    np.testing.assert_array_equal(to_fp8(torch.tensor(EVERY_HALF), fp8_format, scale), clamped)


def test_the_two_front_ends_scale_in_opposite_directions(run):
    x = np.float16([3])
    assert poprt_cast(run, x, "F143", 2).view(FORMATS["F143"]) == 3 / 4
    assert popxl_cast(x, "F143", 2).view(FORMATS["F143"]) == 3 * 4


@pytest.mark.parametrize(
    ("fp8_format", "scale", "size", "clamped", "nan_on_overflow"),
    [
        ("F143", 0, 2.0**-12, 0, 0),
        ("F143", 0, 8, 8, 8),
        ("F143", 0, 2.0**33, 240, np.nan),
        ("F143", -10, 2.0**-12, 0.25, 0.25),
        ("F143", -10, 8, 240, np.nan),
        ("F143", 31, 2.0**33, 4, 4),
        ("F143", 31, 8, 0, 0),
        ("F152", 0, 2.0**-18, 0, 0),
        ("F152", 0, 2.0**46, 57344, np.nan),
        ("F152", -13, 2.0**-18, 2.0**-5, 2.0**-5),
        ("F152", -13, 8, 57344, np.nan),
        ("F152", 31, 2.0**46, 32768, 32768),
        ("F152", 31, 8, 0, 0),
    ],
)
def test_overflow_and_underflow_as_in_poplibs(fp8_format, scale, size, clamped, nan_on_overflow):
    x = np.float32([size, -size, np.nan, np.inf, -np.inf])
    for codes, value in [
        (to_fp8(torch.tensor(x), fp8_format, scale).numpy(), clamped),
        (popxl_cast(x, fp8_format, -scale), clamped),
        (popxl_cast(x, fp8_format, -scale, "ipu_model"), nan_on_overflow),
    ]:
        values = codes.view(FORMATS[fp8_format]).astype(np.float32)
        np.testing.assert_array_equal(values, [value, -value, np.nan, np.nan, np.nan])


@pytest.mark.parametrize(("fp8_format", "tiny", "count"), [("F143", -10, 8), ("F152", -17, 4)])
def test_a_tie_between_subnormals_goes_to_the_even_code(run, fp8_format, tiny, count):
    below = np.arange(count)
    ties = np.float16((below + 0.5) * 2.0**tiny * 2**12)
    assert poprt_cast(run, ties, fp8_format, 12).tolist() == list(below + below % 2)
    above = np.nextafter(ties, np.float16(np.inf))
    assert poprt_cast(run, above, fp8_format, 12).tolist() == list(below + 1)


@pytest.mark.parametrize(
    ("fp8_format", "value", "log2_scale", "code"),
    [
        ("F143", 0.75, 0, 60),
        ("F143", 0.75, -2, 44),
        ("F143", 0.75, 1, 68),
        ("F143", 250, 0, 127),
        ("F152", 0.25, 0, 56),
        ("F152", 0.25, -3, 44),
    ],
)
def test_the_codes_that_popxl_expects(run, fp8_format, value, log2_scale, code):
    x = np.float16([value])
    assert popxl_cast(x, fp8_format, log2_scale) == code
    assert poprt_cast(run, x, fp8_format, -log2_scale) == code
