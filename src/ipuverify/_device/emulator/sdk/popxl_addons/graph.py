"""Graphs whose weights are bound by name."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

import popxl
from popxl import Tensor
from popxl.ops import CallSiteInfo
from popxl.transforms import GradGraphInfo

import popxl_addons
from ipuverify._device.emulator.unimplemented import missing

from .named_tensors import NamedTensors, TensorMap


class _Callable:
    def call_with_info(self, *targs: Any, args: TensorMap | None = None) -> CallSiteInfo:
        bound = (
            self.bind(args or {}) if isinstance(self, BoundGraph) else BoundGraph(self.graph, args)
        )
        return popxl.ops.call_with_info(bound.graph, *targs, inputs_dict=bound.args)

    def call(self, *targs: Any, args: TensorMap | None = None) -> tuple[Tensor, ...]:
        return self.call_with_info(*targs, args=args).outputs

    graph: popxl.Graph


class BoundGraph(_Callable):
    """A graph with some of its inputs already given."""

    subgraph_io_map = missing("popxl_addons.BoundGraph.subgraph_io_map")

    def __init__(self, graph: popxl.Graph, args: TensorMap | None = None) -> None:
        self.graph, self.args = graph, dict(args or {})

    def bind(self, args: TensorMap) -> BoundGraph:
        return BoundGraph(self.graph, {**self.args, **args})


class GraphWithNamedArgs(_Callable):
    def __init__(
        self,
        graph: popxl.Graph,
        args: NamedTensors | None = None,
        grad_graph_info: GradGraphInfo | None = None,
        from_module: Any = None,
        aux: Any = None,
        called_graphs_grad_info: Mapping[Any, Any] | None = None,
    ) -> None:
        self.graph = graph
        self.args = args or NamedTensors()
        self.called_graphs_grad_info = called_graphs_grad_info or {}
        self.autodiff_applied = False
        self._grad_graph_info, self._from_module, self._aux = grad_graph_info, from_module, aux

    @classmethod
    def from_grad_graph(
        cls, grad_graph_info: GradGraphInfo, args: NamedTensors | None = None
    ) -> GraphWithNamedArgs:
        return cls(grad_graph_info.graph, args, grad_graph_info)

    @property
    def grad_graph_info(self) -> GradGraphInfo:
        if self._grad_graph_info is None:
            raise AttributeError("`grad_graph_info` does not exist. Not a gradient graph.")
        return self._grad_graph_info

    @grad_graph_info.setter
    def grad_graph_info(self, grad_graph_info: GradGraphInfo) -> None:
        self._grad_graph_info = grad_graph_info

    def bind(self, args: NamedTensors | None = None) -> BoundGraph:
        """Match by name. Names that the graph lacks are ignored."""
        return BoundGraph(self.graph, self.args.to_mapping(args) if args else {})

    def print_schedule(self) -> str:
        """The ops in the order of their creation, one a line."""
        ops = [f"  {n.op} {list(n.inputs)} -> {n.outputs}" for n in self.graph._nodes]
        return "\n".join([f"Graph : {self.graph.name}", *ops])

    def copy(self) -> GraphWithNamedArgs:
        return GraphWithNamedArgs(self.graph, self.args.copy(), self._grad_graph_info)

    def autodiff(
        self,
        grads_provided: Iterable[Tensor] | None = None,
        grads_required: Iterable[Tensor] | None = None,
        called_graphs_grad_info: Mapping[Any, Any] | None = None,
        method: str = "auto",
        force: bool = False,
    ) -> GraphWithNamedArgs:
        if method not in ("auto", "build_grad", "autodiff"):
            raise ValueError(f"`method` should be 'auto', 'build_grad' or 'autodiff', not {method}")
        if self.autodiff_applied and not force:
            raise Exception("Autodiff has already been applied to the graph. Pass `force=True`.")
        module = self._from_module
        by_hand = module is not None and module.implements_grad_graph and method != "autodiff"
        if method == "build_grad" and not by_hand:
            raise Exception("`build_grad` is used only if `from_module` is specified and has one.")
        if by_hand:
            gradient = module.create_grad_graph(self, grads_provided, grads_required)
        else:
            known = called_graphs_grad_info
            gradient = popxl_addons.autodiff(self, grads_provided, grads_required, known)
        self.autodiff_applied = True
        return gradient
