"""`Layer.from_module`, up to its reference."""

import pytest
import torch

from ipuverify import Case, Layer, UsageError
from ipuverify._budget import Limits
from ipuverify._engine.check import Check
from ipuverify._spec.case import Row
from ipuverify._targets import open_target


class Halve(torch.nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.register_buffer("factor", torch.full((hidden,), 0.5))

    def forward(self, x):
        return x * self.factor


class Bare(torch.nn.Module):
    def forward(self, x):
        return x / 2


def check(module, **params):
    row = Row(Layer.from_module("own", module, graph="unused:build"), dtype="float16")
    return Check(row, Case({"tokens": 3, **params}), open_target("torch"), Limits())


@pytest.mark.parametrize("module", [Halve, Bare])
def test_the_reference_has_the_dtype_of_the_row(module):
    case = check(module, hidden=4)
    y = case.call(case.row.layer.reference, case.tensors)
    torch.testing.assert_close(y, case.tensors["x"] / 2, rtol=0, atol=0)


def test_a_module_too_large_is_never_built():
    with pytest.raises(UsageError, match=r"own needs about .* GB"):
        check(lambda hidden: torch.nn.Linear(hidden, hidden), hidden=10**6).run()
