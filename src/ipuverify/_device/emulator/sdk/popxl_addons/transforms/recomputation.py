from __future__ import annotations

import popxl
from popxl.transforms import ExpectedConnectionType, GradGraphInfo

from ..graph import GraphWithNamedArgs


def recompute_graph(grad_graph: GraphWithNamedArgs) -> GraphWithNamedArgs:
    """A gradient graph that takes the forward graph's inputs in place of its activations."""
    info, old = grad_graph.grad_graph_info, grad_graph.graph

    def like(t: popxl.Tensor) -> popxl.Tensor:
        return popxl.graph_input(**t.spec, name=t.name, by_ref=t in old._by_ref_inputs)

    provided = {
        t: connection.fwd_tensor
        for t, connection in zip(old.inputs, info.expected_inputs)
        if connection.connection_type is ExpectedConnectionType.FwdGrad
    }
    forward = info.forward_graph
    with old.ir.create_empty_graph(f"{old.name}_recomp") as graph:
        given = {t: like(t) for t in provided}
        given.update(info.inputs_dict(popxl.ops.call_with_info(forward, map(like, forward.inputs))))
        given.update({t: like(t) for t in old.inputs if t not in given})
        for t in popxl.ops.call(old, inputs_dict=given):
            popxl.graph_output(t)
    new = GradGraphInfo._create(forward, graph, provided.values(), forward.inputs, info.outputs)
    return GraphWithNamedArgs.from_grad_graph(new, grad_graph.args.remap(given))
