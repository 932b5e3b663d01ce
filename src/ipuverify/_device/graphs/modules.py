"""Calls a layer's module, forwards and backwards, with its weights on the chip or under RTS."""

from __future__ import annotations

from typing import Any

import popxl
import popxl_addons as addons
from popxl import ops

from ipuverify._device.graphs.rts import gather, shard_group
from ipuverify._device.graphs.weights import Built, Loaded, Outputs, grouping, zeros
from ipuverify._device.worker.program import Arrays


class LayerModule(addons.Module):
    """`build` takes x, and returns the tensors named in STAGES, the output first."""

    STAGES: tuple[str, ...] = ("y",)

    def mapping(self, weights: Arrays) -> Arrays:
        """Each variable's data, by its dotted name. Matrices are [in, out]."""
        raise NotImplementedError


class Call:
    """A module's graph and variables.

    With `shard_over`, each weight is an RTS variable. It is spread over that many of the replicas
    that hold the same values, and gathered for the call. With `stored`, weights are kept in
    that dtype and cast for the call.
    """

    def __init__(
        self,
        module: LayerModule,
        x: popxl.Tensor,
        shard_over: int | None = None,
        stored: popxl.dtype | None = None,
    ) -> None:
        self.module, self.x = module, x
        factories, self.graph = module.create_graph(x)
        self.holders: dict[str, popxl.ReplicaGrouping] = {}
        self.variables: dict[str, Any] = {}
        self.shards: Outputs = {}
        self.weights: Outputs = {}
        for name, factory in factories.to_dict().items():
            holders = self.holders[name] = factory.replica_grouping
            blank = zeros(holders, factory.shape, stored or x.dtype)
            options: Any = {"name": name, "replica_grouping": holders}
            if shard_over is None:
                self.variables[name] = self.weights[name] = popxl.variable(blank, **options)
                continue
            self.variables[name], self.shards[name] = popxl.replica_sharded_variable(
                blank, shard_over=shard_over, **options
            )
            self.weights[name] = gather(self.shards[name], shard_group(holders, shard_over))

    def load(self, weights: Arrays) -> Loaded:
        return {self.variables[name]: data for name, data in self.module.mapping(weights).items()}

    def _call(self) -> Any:
        weights = {
            name: weight if weight.dtype == self.x.dtype else ops.cast(weight, self.x.dtype)
            for name, weight in self.weights.items()
        }
        return self.graph.bind(addons.NamedTensors.from_dict(weights)).call_with_info(self.x)

    def backward(self, dy: popxl.Tensor) -> tuple[popxl.Tensor, Outputs]:
        """This replica's gradient of x, and of each weight by its dotted name."""
        inner, weights = self.graph.graph, self.graph.args.to_dict()
        gradient = addons.autodiff(
            self.graph,
            grads_provided=inner.outputs[:1],
            grads_required=[inner.inputs[0], *weights.values()],
        )
        dx, *others = gradient.call(dy, args=gradient.grad_graph_info.inputs_dict(self._call()))
        return dx, dict(zip(weights, others))

    def run(self, dy: popxl.Tensor | None, tensor_parallel: int) -> Built:
        """The stages, or with `dy` the gradients. Those of weights are summed over the
        data-parallel groups, and laid out as in torch.
        """
        if dy is None:
            return dict(zip(self.module.STAGES, self._call().outputs)), self.load
        data_parallel = grouping(1, tensor_parallel).transpose()
        dx, local = self.backward(dy)
        outputs = {"d_x": dx}
        for name, gradient in local.items():
            total = ops.collectives.replicated_all_reduce(gradient, group=data_parallel)
            outputs[f"d_{operand_name(name)}"] = total.T if total.rank == 2 else total
        return outputs, self.load


def operand_name(variable: str) -> str:
    """`mlp.up.weight` is the operand `up`, and `norm.gain` is `gain`."""
    return variable.replace(".weight", "").rpartition(".")[2]
