"""An attention layer's options, and which of its heads each shard holds. It needs only numpy."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ipuverify._errors import UsageError, require_choice

PROJECTIONS = ("query", "key", "value")


@dataclass(frozen=True)
class Heads:
    """A shard holds whole key heads, each with query heads that read it.

    Where the shards are at least twice the key heads, each key head is repeated, and its query
    heads are dealt out over the copies. Heads of zeros fill the places that are left.
    """

    heads: int
    kv_heads: int
    head_size: int
    shards: int = 1
    scale: float | None = None
    window: int | None = None
    causal: bool = True
    rotary: str = "none"
    biases: str = "none"
    head_norm: bool = False
    eps: float = 1e-6

    def __post_init__(self) -> None:
        require_choice("rotary", self.rotary, ("none", "pairs", "halves"))
        require_choice("biases", self.biases, ("none", "qkv", "all"))
        if self.heads % self.kv_heads:
            raise UsageError(f"{self.kv_heads} key heads do not divide {self.heads} query heads")

    @property
    def factor(self) -> float:
        """By which the scores are multiplied."""
        return self.head_size**-0.5 if self.scale is None else self.scale

    @property
    def copies(self) -> int:
        """Of each key head."""
        return max(1, min(self.shards // self.kv_heads, self.heads // self.kv_heads))

    @property
    def local_keys(self) -> int:
        """The key heads on one shard."""
        return -(-self.kv_heads * self.copies // self.shards)

    @property
    def readers(self) -> int:
        """The query heads that read one of those."""
        return -(-self.heads // (self.kv_heads * self.copies))

    @property
    def busy_shards(self) -> int:
        """Those that hold more than zeros."""
        real = self.order("query").reshape(self.shards, -1) < self.heads
        return int(real.any(1).sum())

    def width(self, projection: str) -> int:
        """Of one shard's part of a projection."""
        return self.local_keys * (self.readers if projection == "query" else 1) * self.head_size

    def order(self, projection: str) -> np.ndarray:
        """The head at each place, shard after shard. One past the last head stands for zeros."""
        if projection == "query":
            count = self.heads
            groups = np.arange(count).reshape(self.kv_heads, -1)
            spare = self.copies * self.readers - groups.shape[1]
            order = np.pad(groups, [(0, 0), (0, spare)], constant_values=count).reshape(-1)
        else:
            count = self.kv_heads
            order = np.arange(count).repeat(self.copies)
        places = self.shards * self.width(projection) // self.head_size
        return np.pad(order, (0, places - len(order)), constant_values=count)

    def arranged(self, projection: str, weight: np.ndarray) -> np.ndarray:
        """A weight or bias that leads with its heads, in a form that cuts into equal shards."""
        order = self.order(projection)
        if np.array_equal(order, np.arange(len(weight) // self.head_size)):
            return weight
        heads = weight.reshape(-1, self.head_size, *weight.shape[1:])
        padded = np.concatenate([heads, np.zeros_like(heads[:1])])
        return padded[order].reshape(-1, *weight.shape[1:])

    def sees(self, distance: np.ndarray) -> np.ndarray:
        """Whether a query sees a key that came so many tokens before it."""
        near = np.abs(distance) < (np.inf if self.window is None else self.window)
        return near & (distance >= 0) if self.causal else near


def distances(queries: int, keys: int) -> np.ndarray:
    """How far each key lies before each query, where both count from zero."""
    return np.subtract.outer(np.arange(queries), np.arange(keys))
