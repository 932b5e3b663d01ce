from popxl import Graph
from popxl.ops._calls import _record_call
from popxl.tensor import Constant


def repeat_graph(graph: Graph, repeat_count: int) -> Graph:
    """Move the ops of `graph` into a loop, and return the loop's graph. Variables stay outside."""
    if repeat_count <= 1:
        return graph
    body = graph.ir.create_empty_graph("repeat_graph")
    body._nodes = [node for node in graph._nodes if node.fragment == "run"]
    graph._nodes = [node for node in graph._nodes if node.fragment != "run"]
    for t in (t for node in body._nodes for t in node.outputs):
        t._graph, body._tensors[t.name] = body, graph._tensors.pop(t.name)
    # Each graph runs in a frame of its own, so a tensor can stand for itself on both sides.
    used = dict.fromkeys(t for node in body._nodes for t in node.inputs)
    body._inputs = [t for t in used if t in graph and not isinstance(t, Constant)]
    body._by_ref_inputs = set(body._inputs)
    with graph:
        _record_call("repeat", body, body.inputs, count=repeat_count)
    return body
