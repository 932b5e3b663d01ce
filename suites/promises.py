"""Keeps SDK targets to what the SDK promises. On the other targets, nothing is left out."""

import math

import pytest

# PopTransformer builds the codelets of NormCE, Int4ToHalf and KVCache for no IPU Model.
on_real_chips = pytest.mark.rows(target=["emulator", "torch", "ipu_hw"])


def promised(verify, case, stride, group_size):
    """Whether the target is to get a core collective, or RTS, over groups of this kind.

    popxl's guide to replication allows a stride above 1 only in groups that span all replicas.
    popxl-addons' strided collectives take any grouping.
    """
    replicas = math.prod(verify.row.mesh(case).values())
    return not verify.target.scarce or 1 in (stride, group_size) or stride * group_size == replicas
