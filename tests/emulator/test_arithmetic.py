"""IPU rounding, against a scalar version that uses `struct` and shares no code with it."""

import math
import struct

import numpy as np
import popart
import popxl
import pytest
from numpy.testing import assert_array_equal
from popxl import ops

from ipuverify._device.emulator import KnownDefectWarning, arithmetic, matmul

ALL_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
FINITE = ALL_HALVES[np.isfinite(ALL_HALVES)]


def half(x):
    return struct.unpack("e", struct.pack("e", max(-65504.0, min(65504.0, x))))[0]


def dot(row, column, channels):
    """The running sum is stored as a half after every `channels` products."""
    total = 0.0
    for k in range(0, len(row), channels):
        pairs = zip(row[k : k + channels], column[k : k + channels], strict=True)
        total = half(total + sum(a * b for a, b in pairs))
    return total


def product(a, b, channels):
    return [[dot(row, column, channels) for column in b.T.tolist()] for row in a.tolist()]


def sixteenths(rng, *shape):
    """Sums of their products are exact in float32, so only the half roundings are left."""
    return (rng.integers(-64, 65, shape) / 16).astype(np.float16)


def halves(*values):
    return np.array([values], np.float16)


@pytest.mark.parametrize("chunk", [500, None], ids=["small", "large"])
def test_rounding_agrees_at_every_half_and_around_every_tie(chunk):
    values = np.unique(FINITE).astype(np.float32)
    ties = (values[:-1] + values[1:]) / 2
    beyond = np.float32([-0.0, 65519.9, 65520, -1e9, np.inf, -np.inf, 1e-40, -1e-40])
    x = np.concatenate([values, ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9), beyond])
    parts = np.array_split(x, len(x) // chunk if chunk else 1)
    actual = np.concatenate([arithmetic.round_half(part) for part in parts])
    expected = np.float32([half(value) for value in x.tolist()])
    assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize("size", [3, 3000])
def test_nan_stays_nan_and_spares_its_neighbours(size):
    x = np.resize(np.float32([np.nan, 1e6, 0.1]), size)
    assert_array_equal(arithmetic.round_half(x), np.resize([np.nan, 65504, half(0.1)], size))


def test_every_half_survives_the_trip_to_the_device_and_back(run):
    (actual,) = run(ops.identity, ALL_HALVES[None])
    numbers = ~np.isnan(ALL_HALVES)
    assert_array_equal(actual[numbers].view(np.uint16), ALL_HALVES[numbers].view(np.uint16))
    assert np.isnan(actual[~numbers]).all()


@pytest.mark.parametrize("length", [1, 16, 17, 33, 200])
@pytest.mark.parametrize(("partials", "channels"), [("half", 16), ("float", 1000), ("", 1000)])
def test_half_partials_round_every_16_channels_and_float_ones_once(
    run, rng, length, partials, channels
):
    a, b = sixteenths(rng, 5, length), sixteenths(rng, length, 7)
    actual = run(ops.matmul, a[None], b[None], partialsTypeMatMuls=partials)
    assert_array_equal(actual[0], product(a, b, channels))


@pytest.mark.parametrize("scale", [2.0**-11, 1.0, 32.0], ids=["subnormal", "normal", "overflow"])
def test_half_partials_hold_at_every_magnitude_and_across_tiles(run, rng, monkeypatch, scale):
    monkeypatch.setattr(matmul, "_TILE", 12)
    monkeypatch.setattr(matmul, "_TILE_ROWS", 3)
    a, b = (sixteenths(rng, 2, *shape) * np.float16(scale) for shape in ((7, 150), (150, 9)))
    actual = run(ops.matmul, a, b, partialsTypeMatMuls="half")
    assert_array_equal(actual, [product(x, y, 16) for x, y in zip(a, b, strict=True)])


def test_half_partials_stagnate(run):
    """From 2048 on, a pass that adds 1 is a tie, which rounds back down."""
    a = np.full((1, 1, 16 * 3000), 1 / 16, np.float16)
    b = np.ones((1, 16 * 3000, 1), np.float16)
    assert run(ops.matmul, a, b, partialsTypeMatMuls="half").item() == 2048
    assert run(ops.matmul, a, b).item() == 3000


def test_partials_are_never_narrower_than_the_output(run, rng):
    a, b = sixteenths(rng, 1, 3, 100), sixteenths(rng, 1, 100, 3)
    actual = run(
        lambda a, b: ops.matmul(a, b, output_type=popxl.float32), a, b, partialsTypeMatMuls="half"
    )
    assert_array_equal(actual, a.astype(float) @ b.astype(float))


def test_swish_stores_its_sigmoid_first(run):
    x = FINITE[np.abs(FINITE) < 80]
    gates = [1 / (1 + math.exp(-value)) for value in x.tolist()]
    # Where the sigmoid is within a float32 rounding error of a tie, either neighbour is right.
    low, high = (
        np.array([half(v * half(gate * nudge)) for v, gate in zip(x.tolist(), gates, strict=True)])
        for nudge in (1 - 2**-22, 1 + 2**-22)
    )
    (actual,) = run(ops.swish, x[None])
    assert ((actual == low) | (actual == high)).all()
    assert not actual[x < -17.34].any()


def test_the_ipu_model_rounds_swish_once(run):
    assert run(ops.swish, halves(-18), device="ipu_model").item() == half(-18 / (1 + math.exp(18)))


def test_half_gelu_has_constants_of_its_own(run):
    def gelu(x):
        inner = half(0.802734375 * x + 0.03631591796875 * half(half(x * x) * x))
        return half(half(half(1 + half(math.tanh(inner))) * 0.5) * x)

    x = np.append(np.arange(-64, 65) / 16, [-300, 300]).astype(np.float16)
    assert_array_equal(run(ops.gelu, x[None])[0], [gelu(value) for value in x.tolist()])


def test_half_erf_gelu_multiplies_by_x_last(run):
    x = FINITE[(np.abs(FINITE) < 2.0**-13) | (FINITE == 1.5)]  # halving these first would round
    expected = [half(half(1 + half(math.erf(v / math.sqrt(2)))) * 0.5 * v) for v in x.tolist()]
    assert_array_equal(run(ops.geluerf, x[None])[0], expected)


def input_gradient(function):
    def build(dy, *inputs):
        graph = popxl.gir().create_graph(lambda *xs: function(*xs), *inputs)
        info = popxl.transforms.autodiff(graph)
        saved = info.inputs_dict(ops.call_with_info(graph, *inputs))
        return ops.call(info.graph, dy, inputs_dict=saved)[0]

    return build


def test_the_half_swish_gradient_rounds_each_of_six_steps(run, rng):
    def gradient(dy, x):
        gate = half(1 / (1 + math.exp(-x)))
        return half(half(half(1 + half(half(1 - gate) * x)) * gate) * dy)

    dy, x = sixteenths(rng, 2, 200)
    expected = list(map(gradient, dy.tolist(), x.tolist()))
    assert_array_equal(run(input_gradient(ops.swish), dy[None], x[None])[0], expected)


def test_the_layer_norms_gradient_divides_by_the_width_in_two_steps(run, rng):
    width = 24
    (dy, x), ones, zeros = sixteenths(rng, 2, 1, width), [1.0] * width, [0.0] * width
    row, late = x[0].tolist(), half(width**-0.25)
    mean = half(sum(row) / width)
    inverse = half(1 / math.sqrt(sum(v * v for v in row) / width - mean * mean + 1e-5))
    pairs = list(zip(dy[0].tolist(), layer_norm(row, ones, zeros, stable=False), strict=True))
    along = half(sum(half(d * w) for d, w in pairs) / width / late)
    shift = half(half(sum(d for d, _ in pairs) / width / late) * late)
    expected = [half(half(half(d - shift) - late * half(w * along)) * inverse) for d, w in pairs]
    arrays = dy[None], x[None], halves(*ones), halves(*zeros)
    assert_array_equal(run(input_gradient(ops.layer_norm), *arrays)[0, 0], expected)


def test_softmax_spans_its_axis_and_all_later_ones(run):
    with pytest.warns(KnownDefectWarning, match="all later ones"):
        assert (run(lambda t: ops.softmax(t, 0), np.zeros((1, 2, 4), np.float32)) == 0.125).all()


def test_logsumexp_takes_the_maximum_off_first(run):
    assert run(ops.logsumexp, np.float32([[100, 100]])).item() == np.float32(100 + math.log(2))


def test_half_overflow_clamps_on_hardware_only(run):
    x = halves(60000, -60000)
    assert run(lambda t: t + t, x).tolist() == [[65504, -65504]]
    assert run(lambda t: t + t, x, device="ipu_model").tolist() == [[math.inf, -math.inf]]


def test_floating_point_checks_turn_overflow_into_an_error(run):
    assert run(lambda t: t + t, halves(32752), enableFloatingPointChecks=True).item() == 65504
    with pytest.raises(popart.poplar_application_runtime_error, match="overflowed"):
        run(lambda t: t + t, halves(32768), enableFloatingPointChecks=True)


def test_float_has_no_subnormals_and_half_has(run):
    assert run(lambda t: t / 2, np.float32([[2.0**-126, 2.0**-125]])).tolist() == [[0, 2.0**-126]]
    assert run(lambda t: t / 2, halves(2.0**-23)).item() == 2.0**-24


def test_a_half_sum_accumulates_in_float(run):
    assert run(ops.sum, np.ones((1, 4096), np.float16)).item() == 4096


def test_a_half_mean_overflows_with_its_sum(run):
    with pytest.warns(KnownDefectWarning, match="mean overflows"):
        assert run(ops.mean, np.full((1, 4096), 32, np.float16)).item() == half(65504 / 4096)


def test_a_scalar_takes_the_tensors_dtype(run):
    assert run(lambda t: t + 1e-8, halves(0)).item() == 0


def layer_norm(row, gain, bias, stable):
    mean = half(sum(row) / len(row))
    if stable:
        variance = sum(half(x - mean) ** 2 for x in row) / len(row)
    else:
        variance = max(sum(x * x for x in row) / len(row) - mean * mean, 0)
    inverse = half(1 / math.sqrt(variance + 1e-5))
    steps = zip(row, gain, bias, strict=True)
    return [half(half(half(half(x - mean) * inverse) * g) + b) for x, g, b in steps]


@pytest.mark.parametrize("stable", [False, True])
def test_layer_norm_rounds_its_statistics_and_each_of_four_steps(run, rng, stable):
    x, gain, bias = sixteenths(rng, 6, 24) + 4, sixteenths(rng, 24), sixteenths(rng, 24)
    actual = run(ops.layer_norm, x[None], gain[None], bias[None], enableStableNorm=stable)
    expected = [layer_norm(row, gain.tolist(), bias.tolist(), stable) for row in x.tolist()]
    assert_array_equal(actual[0], expected)


def test_one_pass_variance_warns_on_offset_rows(run, rng):
    x, ones = sixteenths(rng, 1, 2, 24) + 100, np.ones((1, 24), np.float16)
    with pytest.warns(KnownDefectWarning, match="enableStableNorm"):
        run(ops.layer_norm, x, ones, ones)


def narrowed(t):
    return ops.cast(t, popxl.float16)


@pytest.mark.parametrize(
    ("below", "spacing"), [(1, 2**-10), (-3, -(2**-9)), (0, 2**-24), (2 - 2**-10, 2**-10)]
)
def test_stochastic_rounding_picks_a_neighbour_without_bias(run, below, spacing):
    count, share = 40000, 0.25
    x = np.full((1, count), below + share * spacing, np.float32)
    actual = run(narrowed, x, enableStochasticRounding=True).astype(float)
    assert set(actual.flat) == {below, below + spacing}
    standard_error = math.sqrt(share * (1 - share) / count)
    assert abs((actual != below).mean() - share) < 5 * standard_error


def test_stochastic_rounding_leaves_halves_alone(run):
    actual = run(narrowed, FINITE[None].astype(np.float32), enableStochasticRounding=True)
    assert_array_equal(actual[0], FINITE)


def test_stochastic_rounding_follows_the_seed_and_differs_between_replicas(run):
    x = np.full((2, 500), 1 + 2**-11, np.float32)
    first, again, other = (
        run(narrowed, x, seed=seed, enableStochasticRounding=True) for seed in (1, 1, 2)
    )
    assert_array_equal(first, again)
    assert (first != other).any()
    assert (first[0] != first[1]).any()


def test_stochastic_weight_updates_have_each_replicas_own_noise(run):
    weight, step = np.ones((2, 500), np.float16), np.full((2, 500), 2**-11, np.float16)
    actual = run(ops.var_updates.accumulate_, weight, step, enableStochasticRounding=True)
    assert set(actual[0].tolist()) == {1, 1 + 2**-10}
    assert (actual[0] != actual[1]).any()
