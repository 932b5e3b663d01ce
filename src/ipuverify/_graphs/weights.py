"""Puts whole weights into the form that grouped variables take."""

from __future__ import annotations

from typing import Callable, Dict, Tuple

import numpy as np
import popxl
from popxl_addons.array_munging import shard

from ipuverify._worker.program import Arrays

Outputs = Dict[str, popxl.Tensor]
Loaded = Dict[popxl.Tensor, np.ndarray]
Built = Tuple[Outputs, Callable[[Arrays], Loaded]]


def tensor_parallel(shards: int) -> popxl.ReplicaGrouping:
    """The replicas that share one layer. Its transpose groups those that hold the same shard."""
    return popxl.gcg().ir.replica_grouping(stride=1, group_size=shards)


def cut(weight: np.ndarray, shards: int, axis: int) -> np.ndarray:
    """One piece for each group of a variable. With one group, popxl wants no leading axis."""
    return shard(weight, shards, axis) if shards > 1 else weight
