"""The gated MLP, with gate and up cut by columns and down by rows."""

from __future__ import annotations

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.layers import Linear
from popxl_addons.ops.replicated_all_reduce_TP import (
    replicated_all_reduce_identical_grad_inputs,
    replicated_all_reduce_identical_inputs,
)

from ipuverify._graphs.weights import Built, Loaded, cut, tensor_parallel
from ipuverify._worker.program import Arrays


class GatedMLP(addons.Module):
    """Takes the same x on every shard. Returns the stages, of which the first is the output."""

    STAGES = ("y", "gate_proj", "up_proj", "activated", "product", "partial")

    def __init__(self, hidden: int, intermediate: int, shards: int) -> None:
        super().__init__()
        self.group = tensor_parallel(shards)
        holders = self.group.transpose()
        self.gate = Linear(intermediate // shards, bias=False, replica_grouping=holders)
        self.up = Linear(intermediate // shards, bias=False, replica_grouping=holders)
        self.down = Linear(hidden, bias=False, replica_grouping=holders)

    def build(self, x: popxl.Tensor) -> tuple[popxl.Tensor, ...]:
        # The two `identical` forms make the backward pass sum once, at the input.
        x = replicated_all_reduce_identical_inputs(x, group=self.group)
        gate, up = self.gate(x), self.up(x)
        activated = ops.swish(gate)
        product = activated * up
        partial = self.down(product)
        y = replicated_all_reduce_identical_grad_inputs(partial, group=self.group)
        return y, gate, up, activated, product, partial

    @staticmethod
    def mapping(variables: addons.NamedTensors, weights: Arrays, shards: int) -> Loaded:
        return {
            variables.gate.weight: cut(weights["gate"].T, shards, axis=1),
            variables.up.weight: cut(weights["up"].T, shards, axis=1),
            variables.down.weight: cut(weights["down"].T, shards, axis=0),
        }


def gated_mlp(x: popxl.Tensor, *, hidden: int, intermediate: int, shards: int) -> Built:
    factories, graph = GatedMLP(hidden, intermediate, shards).create_graph(x)
    variables = factories.init_zero()
    stages = dict(zip(GatedMLP.STAGES, graph.bind(variables).call(x)))
    return stages, lambda weights: GatedMLP.mapping(variables, weights, shards)
