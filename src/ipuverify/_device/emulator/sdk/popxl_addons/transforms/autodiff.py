"""popxl's autodiff, for graphs with named weights."""

from __future__ import annotations

from functools import partial
from typing import Any, Iterable, Mapping

import numpy as np
import popxl
from popxl import Tensor
from popxl._schedule import apply_identity_patterns

from ..dot_tree import sanitise
from ..graph import GraphWithNamedArgs
from ..graph_common import _gradient_infos
from ..named_replica_grouping import NamedReplicaGrouping
from ..named_tensors import NamedTensors
from ..variable_factory import NamedVariableFactories, VariableFactory


def autodiff(
    graph: GraphWithNamedArgs | popxl.Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Any, Any] | None = None,
) -> GraphWithNamedArgs:
    """The default patterns are applied to the gradient graphs, but not to the forward ones."""
    named = graph if isinstance(graph, GraphWithNamedArgs) else GraphWithNamedArgs(graph)
    known = _gradient_infos(named.called_graphs_grad_info, called_graphs_grad_info)
    infos = popxl.transforms.autodiff(named.graph, grads_provided, grads_required, known, True)
    for info in infos.values():
        apply_identity_patterns(info.graph)
    return GraphWithNamedArgs.from_grad_graph(infos[named.graph])


def autodiff_with_accumulation(
    graph: GraphWithNamedArgs,
    tensors_to_accumulate_grads: Iterable[Tensor],
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Any, Any] | None = None,
    replica_groupings: NamedReplicaGrouping | None = None,
) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
    """As `autodiff`, but the chosen gradients go into running means named `accum.*`."""
    returned, accumulated = list(grads_required or ()), list(tensors_to_accumulate_grads)
    known = called_graphs_grad_info
    info = autodiff(graph, grads_provided, returned + accumulated, known).grad_graph_info
    names = {t: name for name, t in graph.args.to_dict().items()}
    groupings = replica_groupings.to_dict() if replica_groupings else {}
    factories, inputs = {}, {}

    def state(name: str, shape: Any, dtype: popxl.dtype, grouping: Any = None) -> Tensor:
        factories[name] = VariableFactory(partial(np.zeros, shape), dtype, name, True, grouping)
        inputs[name] = factories[name].create_input()
        return inputs[name]

    with info.graph, popxl.in_sequence():
        counter = state("mean_accum_counter", (), popxl.float32)
        for t, gradient in zip(accumulated, info.graph.outputs[len(returned) :]):
            name = names.get(t) or sanitise(t.name)
            mean = state(f"accum.{name}", t.shape, t.dtype, groupings.get(name))
            popxl.ops.var_updates.accumulate_mean_(mean, gradient, counter)
        popxl.ops.var_updates.accumulate_(counter, popxl.constant(1, popxl.float32))
    del info.graph._outputs[len(returned) :]
    named = GraphWithNamedArgs.from_grad_graph(info, NamedTensors.from_dict(inputs))
    return NamedVariableFactories.from_dict(factories), named
