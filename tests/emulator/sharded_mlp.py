"""A tensor-parallel MLP with RTS, for an interpreter that has numpy alone. It prints JSON."""

import importlib.util
import json
import sys

import numpy as np
import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.array_munging import shard
from popxl_addons.layers import Linear
from popxl_addons.ops.replicated_all_reduce_TP import replicated_all_reduce

SHARDS, COPIES = 4, 2


class MLP(addons.Module):
    def __init__(self, holders):
        super().__init__()
        self.holders = holders
        self.up = Linear(2048 // SHARDS, bias=False, replica_grouping=holders)

    def build(self, x, down):
        down = ops.collectives.replicated_all_gather(down, group=self.holders)
        return replicated_all_reduce(ops.relu(self.up(x)) @ down, group=self.holders.transpose())


# Every sum of these is a small whole number, so float16 holds it exactly in any order.
rng = np.random.default_rng(0)
x, up, down = (rng.integers(-1, 2, shape) for shape in ((COPIES, 3, 40), (40, 2048), (2048, 40)))

ir = popxl.Ir(SHARDS * COPIES)
ir._pb_ir.getSessionOptions().partialsTypeMatMuls = "half"
with ir.main_graph:
    holders = ir.replica_grouping(stride=SHARDS, group_size=COPIES)
    _, feed, t = addons.host_load(x[0], popxl.float16, "x")
    _, piece = popxl.replica_sharded_variable(
        shard(down, SHARDS, 0), popxl.float16, replica_grouping=holders
    )
    factories, graph = MLP(holders).create_graph(t, piece)
    weights = factories.init()
    store = addons.host_store(*graph.bind(weights).call(t, piece))

with popxl.Session(ir, "ipu_hw") as session:
    session.write_variables_data({weights.up.weight: shard(up, SHARDS, 1).astype(np.float16)})
    actual = session.run({feed: x.repeat(SHARDS, 0).astype(np.float16)})[store]

result = {
    "python": sys.version_info[:2],
    "numpy": np.__version__,
    "torch": bool(importlib.util.find_spec("torch")),
    "actual": actual.tolist(),
    "expected": (np.maximum(x @ up, 0) @ down).repeat(SHARDS, 0).tolist(),
}
print(json.dumps(result))
