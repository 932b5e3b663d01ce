import popxl
import popxl_addons as addons
from popxl_addons.array_munging import shard
from popxl_addons.layers import Linear
from popxl_addons.ops.replicated_all_reduce_TP import replicated_all_reduce


class FeedForwardTP(addons.Module):
    def __init__(self, hidden, intermediate, shards):
        super().__init__()
        self.group = popxl.gcg().ir.replica_grouping(group_size=shards)
        holders = self.group.transpose()
        self.up = Linear(intermediate // shards, replica_grouping=holders)
        self.down = Linear(hidden, bias=False, replica_grouping=holders)

    def build(self, x):
        partial = self.down(popxl.ops.geluerf(self.up(x)))
        return replicated_all_reduce(partial, group=self.group)


def build(x, hidden, intermediate, shards):
    factories, graph = FeedForwardTP(hidden, intermediate, shards).create_graph(x)
    variables = factories.init()
    (y,) = graph.bind(variables).call(x)

    def cut(weight, axis):
        return shard(weight, shards, axis) if shards > 1 else weight

    def load(weights):
        return {
            variables.up.weight: cut(weights["up.weight"].T, axis=1),
            variables.up.bias: cut(weights["up.bias"], axis=0),
            variables.down.weight: cut(weights["down.weight"].T, axis=0),
        }

    return y, load
