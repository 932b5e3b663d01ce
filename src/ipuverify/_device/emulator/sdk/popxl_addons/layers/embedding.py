from __future__ import annotations

import numpy as np
import popxl
from popxl import ReplicaGrouping, Tensor, ops

from ..module import Module
from .linear import _CutNormal


class Embedding(Module):
    """With several groups, each holds its own rows, and an index outside them gives zeros."""

    def __init__(
        self,
        dtype: popxl.dtype,
        vocab_size: int,
        hidden_size: int,
        axis: int = 0,
        replica_grouping: ReplicaGrouping | None = None,
    ) -> None:
        super().__init__()
        self.dtype, self.vocab_size, self.hidden_size = dtype, vocab_size, hidden_size
        self.axis, self.replica_grouping = axis, replica_grouping
        self.n_shards = replica_grouping.num_groups if replica_grouping else 1
        self.vocab_shard_size = self.get_vocab_shard_size(vocab_size, self.n_shards)
        self.offsets = self.get_offsets(vocab_size, self.n_shards)

    @staticmethod
    def get_vocab_shard_size(vocab_size: int, n_shards: int) -> int:
        """Rounded up to a multiple of 16."""
        return -(-vocab_size // (16 * n_shards)) * 16

    @staticmethod
    def get_offsets(vocab_size: int, n_shards: int) -> np.ndarray:
        return np.arange(n_shards) * Embedding.get_vocab_shard_size(vocab_size, n_shards)

    def build(self, indices: Tensor) -> Tensor:
        draw = _CutNormal((self.vocab_shard_size, self.hidden_size))
        self.weight = self.add_variable_input(
            "weight", draw, self.dtype, False, self.replica_grouping
        )
        return ops.gather(self.weight, indices, self.axis, zero_OOR=self.n_shards > 1)
