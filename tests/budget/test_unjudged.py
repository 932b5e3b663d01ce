"""What cannot be judged, for an overflow or for too wide a budget, and what still can."""

import pytest
import torch
from torch.nn.functional import gelu, linear

from ipuverify import compare

LOWEST = torch.finfo(torch.float16).min


def masked(scores, mask):
    return (scores * 0.3 + mask).softmax(-1)


@pytest.mark.parametrize("arithmetic", ["ieee", "ipu"])
@pytest.mark.parametrize("fill", [LOWEST, -torch.inf, -1e4])
def test_a_mask_is_no_overflow_and_hides_no_failure(k, fill, arithmetic):
    scores, mask = k.normal(16, 16, scale=2) - 100, torch.full((16, 16), fill).triu(1).half()
    verdict = compare(masked(scores, mask), masked, scores, mask, arithmetic=arithmetic)
    assert (verdict.status, verdict.unjudged) == ("pass", 0)
    assert verdict.headroom == pytest.approx(65504 / scores.abs().max().item())
    wrong = masked(scores, mask).flip(0)
    assert compare(wrong, masked, scores, mask, arithmetic=arithmetic).status == "fail"


DISCARDING = {
    "tanh": lambda x: x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3))),
    "sigmoid": lambda x: (x * x * x).sigmoid(),
    "where": lambda x: torch.where(x < 10, x.exp(), x),
    "clamp": lambda x: (x**3).clamp(max=1000),
    "slice": lambda x: x.exp()[:2],
    "relu": lambda x: (2 - x * x * x).relu(),
}


@pytest.mark.parametrize("arithmetic", ["ieee", "ipu"])
@pytest.mark.parametrize("name", DISCARDING)
def test_an_overflow_that_is_discarded_leaves_no_trace(name, arithmetic):
    x, reference = torch.tensor([0.3, 1.1, 60]).half(), DISCARDING[name]
    verdict = compare(reference(x), reference, x, arithmetic=arithmetic)
    assert (verdict.status, verdict.unjudged) == ("pass", 0)


def test_a_reciprocal_discards_an_infinity_but_not_a_clamped_number():
    def sigmoid(x):
        return 1 / (1 + (-x).exp())

    x = torch.tensor([0.3, -30]).half()
    assert compare(sigmoid(x), sigmoid, x).ok
    assert compare(sigmoid(x), sigmoid, x, arithmetic="ipu").status == "overflow"


REACHING = {
    "itself": (lambda x: x.exp(), 1),
    "scaled back": (lambda x: x.exp() / 4096, 1),
    "a reciprocal": (lambda x: 1 + 1000 / x.exp(), 1),
    "a sum": (lambda x: x / x.exp().sum(-1, keepdim=True), 3),
    "a matmul": (lambda x: x.exp() @ torch.eye(3).half(), 3),
    "a softmax": (lambda x: x.exp().softmax(-1), 3),
    "a copy": (lambda x: torch.cat([x.exp(), x.exp().flip(1)], 1), 2),
}


@pytest.mark.parametrize("name", REACHING)
def test_an_overflow_spoils_only_what_it_reaches(name):
    x, (reference, reached) = torch.tensor([[0.3, 0.5, 0.2], [12, 2, 1]]).half(), REACHING[name]
    actual = reference(x)
    verdict = compare(actual, reference, x)
    assert (verdict.status, verdict.unjudged) == ("overflow", reached)
    actual[0, 1] *= 1.1
    verdict = compare(actual, reference, x)
    assert (verdict.status, verdict.worst_index) == ("fail", (0, 1))
    actual[0, 1] = torch.nan
    assert compare(actual, reference, x).failed[0] == "finite"


def test_headroom_counts_a_large_negative_value_that_is_used():
    x = torch.tensor([[-151.0, 100]]).half()
    verdict = compare((x * 201).sum(-1), lambda x: (x * 201).sum(-1), x)
    assert verdict.headroom == pytest.approx(65504 / (151 * 201))


def blurred(x, offset):
    return (x + offset) - offset


def test_a_few_unjudged_elements_are_counted_and_more_are_no_pass(k):
    x, offset = k.normal(16, 64), torch.zeros(16, 64).half()
    offset[:, 0] = 8000
    verdict = compare(blurred(x, offset), blurred, x, offset)
    assert (verdict.status, verdict.unjudged) == ("pass", 16)
    assert "16 could not be judged" in str(verdict)
    offset[:, :4] = 8000
    assert compare(blurred(x, offset), blurred, x, offset).status == "inconclusive"


def test_one_unjudged_row_is_no_pass(k):
    x, offset = 1 + k.uniform(200, 8), torch.zeros(200, 8).half()
    offset[7] = 8000
    verdict = compare(blurred(x, offset), blurred, x, offset)
    assert (verdict.status, verdict.unjudged) == ("inconclusive", 8)


@pytest.mark.parametrize("wrong", [torch.nan, torch.inf])
def test_no_budget_is_wide_enough_for_nan_or_infinity(k, wrong):
    x, offset = k.normal(8), torch.full((8,), 8000).half()
    actual = blurred(x, offset)
    actual[3] = wrong
    assert compare(actual, blurred, x, offset).failed[0] == "finite"


def test_a_pole_within_reach_is_no_pass_and_no_failure():
    def reciprocal(a, b):
        return 1 / (a * a - b)

    a, b = torch.tensor([[1, 2, 1.1], [0, 1, 1.209]]).half()
    assert reciprocal(a, b)[2].isinf()
    verdict = compare(reciprocal(a, b), reciprocal, a, b)
    assert (verdict.status, verdict.unjudged) == ("inconclusive", 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("rows", [1, 64])
def test_sharpness_is_about_the_smallest_gain_that_fails(k, dtype, rows):
    x, weight = k.normal(rows, 256, dtype=dtype), k.normal(64, 256, dtype=dtype)
    exact = linear(x.double(), weight.double())
    sharpness = compare(exact.to(dtype), linear, x, weight).sharpness
    assert compare((exact * (1 + sharpness / 2)).to(dtype), linear, x, weight).ok
    assert compare((exact * (1 + sharpness * 2)).to(dtype), linear, x, weight).status == "fail"


def test_an_exact_result_is_infinitely_sharp(k):
    x = k.normal(4, 4)
    assert compare(x.T, torch.t, x).sharpness == 0


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_a_gelu_that_keeps_its_far_tail_matches(approximate):
    x = torch.tensor([-9.0, -8.0, -7.0, 1.0], dtype=torch.float64)
    cubic = 2 * (2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)
    gate = cubic.sigmoid() if approximate == "tanh" else torch.erfc(-x / 2**0.5) / 2
    assert compare((x * gate).float(), torch.nn.GELU(approximate), x.float()).ok
    assert compare(gelu(x.float(), approximate=approximate), torch.nn.GELU(approximate), x.float())


@pytest.mark.parametrize("name", ["logsumexp", "softmax", "log_softmax"])
def test_rows_with_infinities_give_what_torch_gives(name):
    inf = torch.inf
    x = torch.tensor([[-inf, -inf], [0, 1], [inf, 0], [-inf, 2], [torch.nan, 1]])
    function = getattr(torch, name)
    verdict = compare(function(x, -1), function, x, -1)
    assert verdict.ok, verdict
