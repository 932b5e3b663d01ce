"""Implementations to judge, written apart from both the budgets and the emulator."""

import pytest
import torch
from torch.nn.functional import linear


class Kernels:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape, dtype=torch.float16, scale=1.0):
        return (torch.randn(shape, generator=self.generator) * scale).to(dtype)

    def uniform(self, *shape, dtype=torch.float16, scale=1.0):
        return (torch.rand(shape, generator=self.generator) * scale).to(dtype)

    def mlp_operands(self, tokens=64, hidden=256, wide=512, dtype=torch.float16):
        gate, up = self.normal(2, wide, hidden, dtype=dtype, scale=hidden**-0.5)
        down = self.normal(hidden, wide, dtype=dtype, scale=wide**-0.5)
        return self.normal(tokens, hidden, dtype=dtype), gate, up, down

    @staticmethod
    def _neighbours(x, dtype):
        near = x.to(dtype)
        inner = (near.view(torch.int16) - (near.float().abs() > x.abs()).short()).view(dtype)
        return inner, (inner.view(torch.int16) + 1).view(dtype)

    def truncated(self, x, dtype=torch.float16):
        return self._neighbours(x, dtype)[0]

    def stochastic(self, x, dtype=torch.float16):
        inner, outer = self._neighbours(x, dtype)
        chance = (x - inner.float()) / (outer.float() - inner.float())
        return torch.where(torch.rand(x.shape, generator=self.generator) < chance, outer, inner)

    @staticmethod
    def linear(x, weight, shards=1, per_pass=None, store=None, order=None):
        """With `per_pass`, the running sum is stored after that many products."""
        store = store or (lambda wide: wide.to(x.dtype))
        pieces = []
        for a, b in zip(x.tensor_split(shards, 1), weight.tensor_split(shards, 1), strict=True):
            out = torch.zeros(len(a), len(b), dtype=x.dtype)
            for left, right in zip(
                *(t.split(per_pass or a.shape[1], 1) for t in (a, b)), strict=True
            ):
                out = store(out.float() + linear(left.float(), right.float()))
            pieces.append(out)
        out, *others = (pieces[i] for i in order or range(shards))
        for piece in others:
            out = store(out.float() + piece.float())
        return out

    def mlp(self, x, gate, up, down, shards=4, per_pass=None, store=None, multiply=None):
        store = store or (lambda wide: wide.to(x.dtype))
        gated, other = (self.linear(x, w, 1, per_pass, store).float() for w in (gate, up))
        activated = store(gated * store(gated.sigmoid()).float())
        product = (multiply or store)(activated.float() * other)
        return self.linear(product, down, shards, per_pass, store)


@pytest.fixture
def k():
    return Kernels()
