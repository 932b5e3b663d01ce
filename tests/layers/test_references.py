"""The references against definitions that we did not write."""

import math

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP, LlamaRMSNorm

from ipuverify import assert_matches
from ipuverify.references import blocks, collectives, rts, training
from ipuverify.references.mlp import gated_mlp
from ipuverify.references.norms import layer_norm, rms_norm

HIDDEN, INTERMEDIATE, EPS = 24, 40, 1e-3


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def llama(request):
    torch.manual_seed(0)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "num_attention_heads": 1}
    norm, mlp = LlamaRMSNorm(HIDDEN, EPS), LlamaMLP(LlamaConfig(**sizes))
    torch.nn.init.normal_(norm.weight, 1, 0.5)
    return torch.randn(5, HIDDEN).to(request.param), norm.to(request.param), mlp.to(request.param)


def matrices(mlp):
    return mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight


def test_the_mlp_is_llamas_bit_for_bit(llama):
    x, _, mlp = llama
    assert torch.equal(gated_mlp(x, *matrices(mlp)), mlp(x))


@pytest.mark.parametrize("scale", [1, 0.03, 300], ids=["unit", "near_epsilon", "large"])
def test_the_rms_norm_is_llamas_bit_for_bit(llama, scale):
    x, norm, _ = llama
    assert torch.equal(rms_norm(x * scale, norm.weight, EPS), norm(x * scale))


def test_the_block_is_llamas_bit_for_bit(llama):
    x, norm, mlp = llama
    assert torch.equal(blocks.llama_block(x, norm.weight, *matrices(mlp), EPS), x + mlp(norm(x)))


def test_the_fused_form_takes_up_before_gate(llama):
    x, norm, mlp = llama
    gate, up, down = matrices(mlp)
    y, total = blocks.fused_rms_norm_mlp(
        x, torch.zeros_like(x), norm.weight, torch.cat([up, gate]), down, EPS, "gated_silu"
    )
    assert torch.equal(total, x)
    assert_matches(y.detach(), lambda x: mlp(norm(x)), x)


def test_the_layer_norm_has_the_biased_variance():
    y = layer_norm(torch.tensor([[1.0, 5.0]]), torch.tensor([2.0, 3.0]), torch.ones(2), eps=12.0)
    assert y.tolist() == [[0.0, 2.5]]


def test_gradients_are_those_of_llamas_backward_pass(llama):
    x, _, mlp = llama
    dy = torch.randn_like(x)
    operands = dict(zip(("gate", "up", "down"), matrices(mlp), strict=True), x=x.requires_grad_())
    mlp(x).backward(dy)
    found = training.gradients(gated_mlp, dy, operands)
    assert all(torch.equal(found[f"d_{name}"], tensor.grad) for name, tensor in operands.items())


def test_adam_steps_continue_where_an_optimizer_that_kept_its_state_is():
    torch.manual_seed(0)
    options = {"lr": 0.01, "betas": (0.875, 0.96875), "eps": 1e-3, "weight_decay": 0.1}
    weight, first, second = torch.randn(50), torch.zeros(50), torch.zeros(50)
    optimizer = torch.optim.AdamW([weight], **options)
    for step in range(4):
        weight.grad = torch.randn(50)
        start = weight.clone(), first.clone(), second.clone(), weight.grad
        optimizer.step()
        first, second = (optimizer.state[weight][name] for name in ("exp_avg", "exp_avg_sq"))
        for index, actual in enumerate((weight, first, second)):

            def reference(*state, step=step, index=index):
                return training.adam_step(*state, step=step, **options)[index]

            assert_matches(actual, reference, *start)


@pytest.mark.parametrize(
    ("warm_up", "rates"),
    [(4, [1, 3, 5, 7, 9, 5, 1]), (2, [1, 5, 9, 7, 5, 3, 1]), (0, [9, 7, 5, 3, 1])],
)
def test_the_learning_rate_rises_and_falls_in_straight_lines(warm_up, rates):
    schedule = {"steps": len(rates) - 1, "warm_up": warm_up, "low": 1, "high": 9}
    assert [training.learning_rate(step, **schedule) for step in range(len(rates))] == rates


X = torch.arange(1, 37, dtype=torch.int32).view(2, 3, 2, 3)


@pytest.mark.parametrize(
    ("operator", "combine"),
    [
        ("add", sum),
        ("mul", math.prod),
        ("min", min),
        ("max", max),
        ("square_add", lambda terms: sum(term * term for term in terms)),
    ],
)
def test_a_reduction_combines_the_members_of_one_group(operator, combine):
    expected = np.apply_along_axis(combine, 1, X.numpy())
    assert collectives.all_reduce(X, operator).tolist() == expected.tolist()


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(("mode", "join"), [("concat", np.concatenate), ("new_axis", np.stack)])
def test_a_gather_joins_members_as_numpy_does(mode, join, axis):
    expected = [join(list(group), axis).tolist() for group in X.numpy()]
    assert collectives.all_gather(X, mode, axis).tolist() == expected


def test_a_reduce_scatter_pads_its_end_with_zeros():
    x = torch.tensor([[[1, 2, 3], [10, 20, 30]]])
    assert collectives.reduce_scatter(x, "add").tolist() == [[[11, 22], [33, 0]]]


def test_a_slice_is_the_members_own_and_loses_an_axis_of_one():
    x = torch.tensor([[[1, 2], [3, 4]]])
    assert collectives.replicated_slice(x, 0).tolist() == [[1, 4]]


def test_a_shard_is_padded_and_its_factor_divides_the_group():
    assert [rts.shard_size(10, 6, factor) for factor in range(1, 8)] == [10, 5, 4, 0, 0, 2, 0]
