"""A small decoder in plain torch: RMS norms, rotary attention with grouped keys, a gated MLP."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.functional import silu


@dataclass(frozen=True)
class Sizes:
    vocabulary: int = 50
    hidden: int = 64
    intermediate: int = 96
    heads: int = 8
    key_heads: int = 4
    layers: int = 2
    eps: float = 1e-5
    rotary_base: float = 10000.0

    @property
    def head_size(self):
        return self.hidden // self.heads


class Norm(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.weight, self.eps = nn.Parameter(1 + torch.randn(sizes.hidden) / 10), sizes.eps

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return wide.to(x.dtype) * self.weight


class Attention(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.sizes = sizes
        self.q = nn.Linear(sizes.hidden, sizes.hidden, bias=False)
        self.k = nn.Linear(sizes.hidden, sizes.key_heads * sizes.head_size, bias=False)
        self.v = nn.Linear(sizes.hidden, sizes.key_heads * sizes.head_size, bias=False)
        self.out = nn.Linear(sizes.hidden, sizes.hidden)

    def forward(self, x, cos, sin):
        def heads(flat):
            return flat.unflatten(-1, (-1, self.sizes.head_size)).transpose(0, 1)

        def rotated(x):
            first, second = x.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        group = self.sizes.heads // self.sizes.key_heads
        q = rotated(heads(self.q(x)))
        k = rotated(heads(self.k(x))).repeat_interleave(group, 0)
        v = heads(self.v(x)).repeat_interleave(group, 0)
        scores = q @ k.mT * self.sizes.head_size**-0.5
        later = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        weights = scores.masked_fill(later, -torch.inf).softmax(-1)
        return self.out((weights @ v).transpose(0, 1).flatten(1))


class MLP(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.gate = nn.Linear(sizes.hidden, sizes.intermediate, bias=False)
        self.up = nn.Linear(sizes.hidden, sizes.intermediate, bias=False)
        self.down = nn.Linear(sizes.intermediate, sizes.hidden, bias=False)

    def forward(self, x):
        return self.down(silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.norm_1, self.attention = Norm(sizes), Attention(sizes)
        self.norm_2, self.mlp = Norm(sizes), MLP(sizes)

    def forward(self, x, cos, sin):
        x = x + self.attention(self.norm_1(x), cos, sin)
        return x + self.mlp(self.norm_2(x))


class Decoder(nn.Module):
    """Maps tokens to the logits of each position."""

    def __init__(self, sizes):
        super().__init__()
        self.sizes = sizes
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.hidden)
        self.layers = nn.ModuleList(Block(sizes) for _ in range(sizes.layers))
        self.norm = Norm(sizes)
        self.head = nn.Linear(sizes.hidden, sizes.vocabulary, bias=False)

    def forward(self, tokens):
        x, size = self.embedding(tokens), self.sizes.head_size
        rates = self.sizes.rotary_base ** (-torch.arange(0, size, 2) / size)
        angles = torch.arange(len(tokens))[:, None] * rates
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.head(self.norm(x))


def example(**sizes):
    """A model with seeded random weights, and a prompt."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Decoder(Sizes(**sizes)).eval()
        return model, torch.randint(model.sizes.vocabulary, (12,))
