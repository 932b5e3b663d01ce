"""`Layer.from_module`, on the emulator."""

import sys

import numpy as np
import pytest
import torch
from torch import nn

from ipuverify import Case, Layer, Operand, UsageError
from ipuverify._budget import Limits
from ipuverify._device.module_view import Weights
from ipuverify._engine.check import Check
from ipuverify._spec.case import Row
from ipuverify._targets import open_target


@pytest.fixture
def check(monkeypatch):
    def run(module, builder, params, **options):
        monkeypatch.setitem(sys.modules, "builders", type(sys)("builders"))
        target = open_target("emulator")
        sys.modules["builders"].build = lambda **values: builder(sys.modules["popxl"], values)
        layer = Layer.from_module("own", module, graph="builders:build", **options)
        return Check(Row(layer, dtype="float16"), Case(params), target, Limits()).run()

    return run


class Turn(nn.Module):
    """Scales each token by the cosine of its position times a frequency."""

    def __init__(self, hidden):
        super().__init__()
        self.register_buffer("frequencies", torch.linspace(0.1, 1, hidden))

    def forward(self, x):
        return x * (torch.arange(len(x))[:, None] * self.frequencies).cos().to(x.dtype)


@pytest.mark.parametrize(("dtype", "status"), [(np.float32, "pass"), (np.float16, "fail")])
def test_buffers_keep_their_dtype_and_so_hide_no_narrow_angle(check, dtype, status):
    def build(popxl, values):
        frequencies = torch.linspace(0.1, 1, 8).numpy().astype(dtype)
        angles = np.arange(2048).astype(dtype)[:, None] * frequencies
        return values["x"] * popxl.constant(np.cos(angles).astype(np.float16))

    assert check(Turn, build, {"tokens": 2048, "hidden": 8}).status == status


def test_a_float32_buffer_may_meet_the_activations(check):
    class Halve(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("factor", torch.full((4,), 0.5))

        def forward(self, x):
            return x * self.factor

    assert check(Halve, lambda _, v: v["x"] * 0.5, {"tokens": 3, "hidden": 4}).status == "pass"


def linear(popxl, values, seen=None):
    """Its loader is written for a torch module, as an `hf_mapping` is."""
    weight = popxl.variable(np.zeros((4, 4), np.float16))
    bias = popxl.variable(np.zeros(4, np.float16))

    def load(module):
        if seen is not None:
            seen.append(module["weight"])
        given = np.zeros(4, np.float16) if module.bias is None else module.bias.data
        return {weight: module.weight.data.T.numpy(), bias: given}

    return values["x"] @ weight + bias, load


@pytest.mark.parametrize("bias", [True, False])
def test_a_parameter_may_be_a_list_or_have_a_weights_name(check, bias):
    params = {"tokens": 3, "hidden": 4, "bias": bias, "sizes": [4, 4]}
    outcome = check(lambda sizes, bias: nn.Linear(*sizes, bias=bias), linear, params)
    assert outcome.status == "pass"


def test_real_weights_reach_the_loader(check):
    real, seen = nn.Linear(4, 4).state_dict(), []
    params = {"tokens": 3, "hidden": 4}
    outcome = check(lambda: nn.Linear(4, 4), lambda *a: linear(*a, seen), params, weights=real)
    assert outcome.status == "pass"
    assert np.array_equal(seen[0], real["weight"].half().numpy())


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ({"weight": torch.ones(4, 4)}, "lack bias"),
        ({"wieght": torch.ones(4, 4)}, "no place for the weights wieght"),
        ({"weight": torch.ones(4, 5)}, r"shape \(4, 5\), and the module wants \(4, 4\)"),
    ],
)
def test_weights_that_do_not_fit_are_named(check, weights, words):
    with pytest.raises(UsageError, match=words):
        check(lambda: nn.Linear(4, 4), linear, {"tokens": 3, "hidden": 4}, weights=weights)


@pytest.mark.parametrize(("gain", "status"), [(2, "pass"), (2.02, "fail")])
def test_a_module_may_have_several_inputs_and_outputs(check, gain, status):
    class Embed(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(11, 8)

        def forward(self, shift, ids):
            return self.words(ids) + shift, None, 2 * shift

    def build(popxl, values):
        table = popxl.variable(np.zeros((11, 8), np.float16))
        y = popxl.ops.gather(table, values["ids"]) + values["shift"]
        return (y, values["shift"] * gain), lambda weights: {table: weights["words.weight"]}

    def inputs():
        return {"ids": Operand((2, 5), below=11), "shift": (2, 5, 8)}

    assert check(Embed, build, {}, inputs=inputs, outputs=["y", "twice"]).status == status


def test_weights_read_as_the_module_that_they_came_from():
    module = nn.ModuleDict({"h": nn.Sequential(nn.Linear(2, 3), nn.GELU(), nn.Linear(3, 2, False))})
    weights = Weights({name: each.detach().numpy() for name, each in module.named_parameters()})
    assert torch.equal(weights.h[2].weight.data, module.h[2].weight)
    assert weights.h[2].bias is None
    assert weights.state_dict().keys() == module.state_dict().keys() == weights.keys()


def test_a_module_too_large_is_never_built(check):
    with pytest.raises(UsageError, match=r"own needs about .* GB"):
        check(lambda hidden: nn.Linear(hidden, hidden), linear, {"tokens": 3, "hidden": 10**6})


def test_an_output_that_the_module_lacks_is_named(check):
    with pytest.raises(UsageError, match="returns nothing for cache"):
        check(lambda: nn.Linear(4, 4), linear, {"tokens": 3, "hidden": 4}, outputs=["y", "cache"])
