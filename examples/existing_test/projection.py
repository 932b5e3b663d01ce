"""A team's own popxl code: a linear layer whose sum is split over the replicas."""

import numpy as np
import popxl
import popxl_addons as addons
from popxl_addons.array_munging import shard


def project(x, weight, shards):
    """Returns every replica's copy of `x @ weight.T`, computed in float16."""
    ir = popxl.Ir(replication=shards)
    with ir.main_graph:
        each = ir.replica_grouping(group_size=1)
        x = popxl.variable(shard(x, shards, 1), popxl.float16, replica_grouping=each)
        weight = popxl.variable(shard(weight.T, shards, 0), popxl.float16, replica_grouping=each)
        stream = addons.host_store(popxl.ops.collectives.replicated_all_reduce(x @ weight))
    with popxl.Session(ir, "ipu_hw") as session:
        return np.array(session.run()[stream])
