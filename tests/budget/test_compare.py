"""What `compare` takes, and what it refuses."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

from ipuverify import UsageError, assert_matches, compare


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_module_matches_itself(k, dtype):
    torch.manual_seed(0)
    mlp = llama.LlamaMLP(LlamaConfig(hidden_size=64, intermediate_size=96))
    module = nn.Sequential(llama.LlamaRMSNorm(64), mlp, nn.LayerNorm(64), nn.Dropout()).eval()
    x = k.normal(2, 9, 64, dtype=dtype)
    assert_matches(module.to(dtype)(x), module, x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_without_autograd(k, mode):
    with mode():
        x, module = k.normal(4, 8), nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).half()
        assert_matches(module(x), module, x)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ml_dtypes.bfloat16, ">f4"])
def test_arrays_of_any_layout_are_taken(dtype):
    x = np.linspace(1, 2, 24).astype(dtype).reshape(4, 6)[::-1].T
    x.flags.writeable = False
    assert_matches(x * x, torch.square, x)
    assert_matches((x * x)[0, 0], torch.square, x[0, 0])


def test_nothing_is_modified(k):
    x, module = k.normal(5, 4), nn.Linear(4, 4).half()
    before = x.clone(), module.bias.detach().clone()

    def reference(x):
        module.bias.data.add_(1)
        return x.mul_(3)

    assert_matches(x * 3, reference, x)
    assert not compare(x, reference, x).ok
    assert torch.equal(x, before[0])
    assert torch.equal(module.bias, before[1])


def test_half_matmuls_of_the_reference_are_never_run(k):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    seen, x = [], k.normal(8, 8)
    actual = (x @ x).exp()
    with Spy():
        compare(actual, lambda x: (x @ x).exp(), x)
    assert "exp" in seen
    assert "mm" not in seen


def test_large_operands_are_judged_alike_in_tiles(k):
    x, weight = k.normal(8, 2048), k.normal(1100, 2048)
    actual = (x.float() / 3).half().float() @ weight.float().T
    assert_matches(actual.half(), lambda x, weight: x / 3 @ weight.T, x, weight, shards=2)
    assert_matches(actual.half().T, lambda x, weight: weight @ (x / 3).T, x, weight)
    actual[3, 1099] += 1
    assert compare(actual.half(), lambda x, w: x / 3 @ w.T, x, weight).worst_index == (3, 1099)


def test_several_results_are_judged_together(k):
    x = k.normal(50)

    def reference(x):
        return {"a": x.exp(), "b": x.sin()}

    assert_matches(reference(x), reference, x)
    assert str(compare({"a": x.exp(), "b": x}, reference, x)).startswith("in actual['b'], ")


def test_a_failure_says_what_where_and_by_which_rule(k):
    x = k.normal(4, 128)
    actual = x.exp()
    actual[2, 17] = 100
    with pytest.raises(AssertionError) as failure:
        assert_matches(actual, torch.exp, x, shards=2)
    lines = str(failure.value).splitlines()
    assert lines[0] == "1 of 512 elements are outside their budget"
    assert lines[-2].startswith("  worst: index (2, 17): got 100, expected ")
    assert "statistical bound; float16 storage" in lines[-1]


def test_the_figures_are_plain_data_and_the_tolerance_pair_passes(k):
    x = k.normal(64, 64)
    verdict = compare(x @ x, torch.matmul, x, x)
    figures = json.loads(json.dumps(verdict.figures(), allow_nan=False))
    pair = {name: figures[name] for name in ("rtol", "atol")}
    actual, expected = (x @ x).double(), x.double() @ x.double()
    assert torch.allclose(actual, expected, **pair)
    assert not torch.allclose(actual, expected, **{name: 0.99 * pair[name] for name in pair})
    assert verdict.max_abs == pytest.approx((actual - expected).abs().max().item())
    assert verdict.headroom == pytest.approx(65504 / expected.abs().max().item())
    assert verdict.reduction == 64


@pytest.mark.parametrize(
    "reference, words",
    [
        (torch.linalg.inv, "aten.linalg_inv"),
        (torch.fft.fft, "aten._fft"),
        (torch.lgamma, "aten.lgamma"),
        (nn.Dropout(), "random numbers"),
        (lambda x: x * x.exp().sum().item(), "a rounded result as a Python number"),
        (lambda x: x.to(torch.float8_e8m0fnu), "torch.float8_e8m0fnu"),
        (lambda x: 1.5, "returned float"),
        (lambda x: (x, x), "actual has one tensor, but the reference returns [0], [1]"),
        (torch.eye(4), "pass the function or module"),
    ],
)
def test_a_reference_without_a_budget_is_named(k, reference, words):
    x = k.normal(4, 4, dtype=torch.float32)
    with pytest.raises(UsageError) as error:
        compare(x, reference, x)
    assert words in str(error.value)


@pytest.mark.parametrize(
    "name, value",
    [("partials", "half"), ("shards", 0), ("shards", 2.5), ("rounding", "up"), ("arithmetic", 1)],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(UsageError, match=f"{name} is {value!r}"):
        compare(torch.ones(1), torch.exp, torch.zeros(1), **{name: value})


def test_a_result_that_is_nan_everywhere_is_no_pass(k):
    x = k.normal(4, 8)
    assert compare(x * torch.nan, lambda x: (x - x) / (x - x), x).status == "inconclusive"


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_mask_of_the_lowest_number_is_no_overflow(k, dtype):
    x = k.normal(16, 32, dtype=dtype)
    mask = torch.full_like(x, torch.finfo(dtype).min).triu(1)
    assert compare(x.softmax(-1), lambda x: (x + mask).softmax(-1), x).status == "fail"


def test_a_module_keeps_its_running_statistics(k):
    norm, x = torch.nn.BatchNorm1d(8), k.normal(64, 8, dtype=torch.float32)
    actual = norm(x)
    before = {name: tensor.clone() for name, tensor in norm.state_dict().items()}
    assert compare(actual, norm, x).ok
    torch.testing.assert_close(dict(norm.state_dict()), before, rtol=0, atol=0)


def test_parts_that_are_none_are_left_out(k):
    x = k.normal(4, 8)
    assert compare((x * 3, None), lambda x: (x * 3, None), x).ok


@pytest.mark.parametrize(
    ("actual", "options", "cause"),
    [
        (torch.ones(2) + 5j, {}, "complex"),
        (torch.ones(2).numpy() + 5j, {}, "complex"),
        (torch.ones(2).to_sparse(), {}, "sparse"),
        ((), {}, "no tensor"),
        (torch.ones(2), {"shards": ()}, "shards"),
        (torch.ones(2), {"tolerances": 3}, "tolerances"),
        (torch.ones(2), {"target": []}, "target"),
    ],
)
def test_what_cannot_be_compared_is_refused(actual, options, cause):
    with pytest.raises(UsageError, match=cause):
        compare(actual, torch.abs, torch.ones(2), **options)
