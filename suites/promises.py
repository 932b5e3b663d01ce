"""Keeps SDK targets to what the SDK promises. On the other targets, nothing is left out."""

import math

import pytest

from ipuverify._targets.support import takes_group
from ipuverify.strategies import divisors

# PopTransformer builds the codelets of NormCE, Int4ToHalf and KVCache for no IPU Model.
on_real_chips = pytest.mark.rows(target=["emulator", "torch", "ipu_hw"])


def promised(grouping):
    """Whether a core collective may be given this grouping."""
    return takes_group(grouping["replicas"], grouping["stride"], grouping["group_size"])


def promised_on_mesh(mesh, stride, group_size):
    replicas = math.prod(mesh.get(axis, 1) for axis in ("data_parallel", "shards", "hidden_shards"))
    return takes_group(replicas, stride, group_size)


def shard_factors(mesh, *strides):
    """The RTS factors for variables whose data-parallel copies lie at these strides."""
    return divisors("data_parallel")(mesh).filter(
        lambda factor: all(promised_on_mesh(mesh, stride, factor) for stride in strides)
    )
