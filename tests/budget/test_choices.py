"""Integers are exact, and so is a choice unless rounding can change it."""

import copy

import pytest
import torch
import transformers
from torch.nn import functional as f
from transformers.models.t5.modeling_t5 import T5Attention

from ipuverify import compare
from ipuverify._budget import Limits, Lowering, judge, trace

TABLE = torch.arange(64.0).sin().view(16, 4)
# Each takes scores that have been rounded, and gives a row for each of theirs.
CHOICES = {
    "topk": lambda s: TABLE[s.topk(2).indices].sum(1),
    "sort": lambda s: TABLE[s.argsort(descending=True)[:, 1]],
    "kthvalue": lambda s: TABLE[s.kthvalue(7).indices],
    "one_hot": lambda s: f.one_hot(s.topk(2).indices, 16).sum(1).float() @ TABLE,
    "list": lambda s: torch.stack([TABLE[row[1]] for row in s.topk(2).indices.tolist()]),
    "bucket": lambda s: TABLE[torch.bucketize(s[:, 1].clone(), torch.tensor([0.5, 1, 4]))],
    "cast": lambda s: TABLE[s[:, 1].long() & 7],
    "mask": lambda s: torch.zeros(len(s), 4).index_put((s[:, 1] >= 1,), TABLE[1]),
    "branch": lambda s: torch.stack([TABLE[1] if row[1] >= 1 else TABLE[2] for row in s]),
}


def scores(nudge=0.0):
    """Three times these are far apart, but row 5 has its second and third place at 1."""
    x = torch.tensor([7.3, 2.5, 0.7, 0.3, 0.1, -0.4, -1.2, -2.5]).repeat(12, 1) / 3
    x[5, 1:3] = torch.tensor([1 + 2e-7 - nudge, 1 - 2e-7 + nudge]) / 3
    return x


@pytest.mark.parametrize("name", CHOICES)
def test_only_what_depends_on_an_open_choice_goes_unjudged(name):
    def reference(x):
        return CHOICES[name](x * 3.1 * (3 / 3.1))

    x = scores()
    usual, other = reference(x), reference(scores(nudge=1e-3))
    assert (usual != other).any(1).nonzero().tolist() == [[5]]
    verdict = compare(usual, reference, x)
    assert (verdict.status, verdict.unjudged) == ("pass", 0)
    verdict = compare(other, reference, x)
    assert (verdict.status, verdict.unjudged) == ("inconclusive", 4)
    assert "that rounding can change" in str(verdict)
    other[6] = other[5]
    verdict = compare(other, reference, x)
    assert (verdict.status, verdict.worst_index[0]) == ("fail", 6)


@pytest.mark.parametrize("pair", [(1, 2), (0, 6), (6, 59), (17, 30)])
def test_either_side_of_a_tie_may_be_chosen(pair):
    def reference(x):
        return (x * 3.1).topk(2).indices.sum(-1).float().sin()

    x = torch.arange(60.0).cos()[None]
    x[0, 40], x[0, pair] = 3, 2
    results = [torch.tensor([40.0 + each]).sin() for each in pair]
    assert sorted(compare(y, reference, x).status for y in results) == ["inconclusive", "pass"]


def test_a_filter_may_keep_either_of_two_rivals():
    def reference(x):
        s = x * 3.1
        return s.masked_fill(s < s.topk(2).values[:, -1:], -torch.inf).softmax(-1)

    assert compare(reference(scores()), reference, scores()).ok
    assert compare(reference(scores(nudge=1e-6)), reference, scores()).status == "inconclusive"


def test_an_open_order_within_the_chosen_changes_nothing():
    def reference(x):
        weights, experts = (x * 3.1).softmax(-1).topk(3)
        return (weights[..., None] * TABLE[experts]).sum(1)

    budget = trace(reference, [scores()], Lowering())
    verdict = judge(reference(scores()), budget, Limits())
    assert (verdict.status, verdict.unjudged) == ("pass", 0)


def test_sorted_values_may_trade_places(k):
    x = k.normal(4, 2000, scale=0.1)
    other = k.stochastic(x.float().exp()).sort().values

    def reference(x):
        return x.exp().sort().values

    assert compare(other, reference, x, rounding="stochastic").ok
    assert compare(other * 1.01, reference, x, rounding="stochastic").status == "fail"


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: (x / 0.3).round().clamp(-8, 7).int() & 0xF,
        lambda x: (x / 0.3).round().clamp(-8, 7).to(torch.int8) * 40,
        lambda x: (x / 0.3).long() // 2 % 3,
        lambda x: (x / 0.3).argmax(1) + 2**60,
        lambda x: torch.logical_not((x * 3).relu() * -0.1).int(),
        lambda x: (x * 3).isfinite().sum(1),
    ],
)
def test_integers_made_from_rounded_values_are_exact(k, reference):
    x = k.normal(16, 64, dtype=torch.float32)
    actual = reference(x)
    assert compare(actual, reference, x).ok
    actual.view(-1)[3] += 1
    assert compare(actual, reference, x).status == "fail"


def test_a_quantised_value_may_be_one_step_off_where_rounding_can_change_it():
    def reference(x):
        return (x * 10).round().to(torch.int8).clamp(-100, 100).float() / 10

    x = torch.tensor([5.05, 5.0, 6.0, 7.0])
    assert all(compare(torch.tensor([y, 5, 6, 7]), reference, x).ok for y in (5.0, 5.1))
    assert compare(torch.tensor([5.3, 5, 6, 7]), reference, x).status == "fail"


def test_t5s_buckets_are_judged_though_some_lie_on_an_edge():
    torch.manual_seed(0)
    attention = T5Attention(transformers.T5Config(d_model=8, d_kv=4, num_heads=2), True, 0)
    actual = attention.compute_bias(70, 70)
    assert compare(actual, lambda: attention.compute_bias(70, 70)).ok
    assert compare(actual.sum() * 1.01, lambda: attention.compute_bias(70, 70).sum()).failed
    assert compare(actual.mT, lambda: attention.compute_bias(70, 70)).status == "fail"


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_a_token_that_may_take_another_expert_does_not_hide_the_others(k, family, experts):
    torch.manual_seed(0)
    sizes = dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16)
    config = transformers.AutoConfig.for_model(
        family, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2,
        num_key_value_heads=2, vocab_size=8, num_experts_per_tok=2, initializer_range=0.3, **sizes,
    )  # fmt: skip
    layer = transformers.AutoModel.from_config(config, experts_implementation=experts).layers[0].mlp
    x = k.normal(1, 10, 16, dtype=torch.float32)
    with torch.no_grad():
        # For token 4, make the third expert level with the second.
        token, router = x[0, 4], layer.gate.weight
        (_, high, low), (_, second, third) = (router @ token).topk(3)
        router[third] += (high - low) * token / token.square().sum()
        results = []
        for favoured in (second, third):
            other = copy.deepcopy(layer)
            other.gate.weight[favoured] += 1e-6 * token / token.square().sum()
            results.append(layer(x).index_copy(1, torch.tensor([4]), other(x)[:, 4:5]))
    verdicts = [compare(each, layer, x) for each in results]
    assert sorted((each.status, each.unjudged) for each in verdicts) == [
        ("inconclusive", 16),
        ("pass", 0),
    ]
    for result in results:
        result[0, 7] *= 1.001
        assert compare(result, layer, x).status == "fail"
