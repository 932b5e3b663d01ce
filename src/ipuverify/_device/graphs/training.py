"""Steps of AdamW on the gated MLP, with float32 weights and both moments under RTS."""

from __future__ import annotations

from typing import Any

import numpy as np
import popxl
from popxl import ops
from popxl_addons.ops import replicated_strided_collectives as strided

from ipuverify._device.graphs.mlp import GatedMLP
from ipuverify._device.graphs.modules import LayerCall
from ipuverify._device.graphs.rts import gather, shard_group
from ipuverify._device.graphs.weights import Built, Loaded, Outputs, grouping, zeros


def schedule(steps: int, warm_up: int, low: float, high: float) -> np.ndarray:
    """The learning rate of each step."""
    rising = np.linspace(low, high, warm_up, endpoint=False)
    return np.concatenate([rising, np.linspace(high, low, steps - warm_up, endpoint=False)])


def adam_steps(
    x: popxl.Tensor,
    dy: popxl.Tensor,
    *,
    hidden: int,
    intermediate: int,
    shards: int,
    data_parallel: int,
    shard_over: int,
    state_shard_over: int,
    steps: int,
    warm_up: int,
    low: float,
    high: float,
    betas: list[float],
    eps: float,
    weight_decay: float,
) -> Built:
    """Each run is one step. Every output holds gate, up and down as [3, intermediate, hidden]."""
    call = LayerCall(GatedMLP(hidden, intermediate, shards), x, shard_over, stored=popxl.float32)
    holders = grouping(shards, data_parallel)
    weight_group, group = shard_group(holders, shard_over), shard_group(holders, state_shard_over)
    # The replicas that keep the same shard of the optimiser's state.
    copies = grouping(shards * state_shard_over, data_parallel // state_shard_over)
    rates = popxl.constant(-schedule(steps, warm_up, low, high), popxl.float32)
    state: Loaded = {}

    def moment(name: str, like: popxl.Tensor) -> popxl.Tensor:
        blank = zeros(holders, like.shape, popxl.float32)
        variable, shard = popxl.replica_sharded_variable(
            blank, name=name, replica_grouping=holders, shard_over=state_shard_over
        )
        state[variable] = blank
        return shard

    stages: dict[str, list[Any]] = {"gradient": [], "first": [], "second": [], "updated": []}
    gradients = call.backward(dy)
    for name in ("gate.weight", "up.weight", "down.weight"):
        weight = call.weights[name]
        # Adam's op counts the step itself, so each weight has its own count.
        step = popxl.variable(0.0, popxl.float32, name=f"{name}.step")
        state[step] = np.zeros((), np.float32)
        rate = ops.gather(rates, ops.cast(step, popxl.int32))
        first, second = moment(f"{name}.first", weight), moment(f"{name}.second", weight)
        partial = strided.replicated_reduce_scatter_strided(gradients[name], "add", group, True)
        gradient = strided.replicated_all_reduce_strided(partial, group=copies)
        ops.var_updates.accumulate_moving_average_(first, gradient, betas[0])
        ops.var_updates.accumulate_moving_average_square_(second, gradient, betas[1])
        decaying = ops.collectives.replica_sharded_slice(weight, group)
        update = ops.var_updates.adam_updater(
            first, second, decaying, step, weight_decay, betas[0], betas[1], eps
        )
        # The weight is cut differently from the state, so the update is gathered and cut again.
        update = ops.collectives.replica_sharded_slice(gather(update, group), weight_group)
        ops.scaled_add_(call.shards[name], update, b=rate)
        wholes = [gather(shard, group) for shard in (gradient, first, second)]
        for stage, whole in zip(stages, [*wholes, gather(call.shards[name], weight_group)]):
            rows = whole if name == "down.weight" else whole.T
            stages[stage].append(rows.reshape((1, *rows.shape)))
    outputs: Outputs = {stage: ops.concat(parts) for stage, parts in stages.items()}
    # Returning a variable declares that the graph is meant to change it.
    outputs.update({v.name: v for v in (*state, *call.variables.values())})
    return outputs, lambda weights: {**call.load(weights), **state}
