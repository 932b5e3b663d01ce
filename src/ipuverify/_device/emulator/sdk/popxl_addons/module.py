"""Layers that declare their own weights."""

from __future__ import annotations

import contextlib
import functools
import warnings
from typing import Any, Callable, Iterable, Iterator, Sequence

import popxl
from popxl import ReplicaGrouping, Tensor

from ._gradients import Saved, WeightGradients, by_hand
from .graph import GraphWithNamedArgs
from .graph_cache import GraphCache
from .graph_common import _gradient_infos
from .named_tensors import NamedTensors
from .variable_factory import NamedVariableFactories, VariableFactory


def _scoped(build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build)
    def in_scope(self: Module, *args: Any, **kwargs: Any) -> Any:
        scope = self._name_scope
        with popxl.name_scope(scope) if scope else contextlib.nullcontext():
            return build(self, *args, **kwargs)

    return in_scope


class _KnownGradients:
    """The gradient graphs of the graphs that a module and its sub-modules call."""

    def __init__(self) -> None:
        self._parts: list[Any] = []

    def add(self, fwd_graph: Any, grad_graph: Any) -> None:
        self.add_submap({fwd_graph: grad_graph})

    def add_submap(self, called_graphs_grad_info: Any) -> None:
        self._parts.append(called_graphs_grad_info)

    def consolidate(self) -> dict[Any, Any]:
        maps = (p.consolidate() if isinstance(p, _KnownGradients) else p for p in self._parts)
        return _gradient_infos(*maps)


class Module(popxl.Module):
    """Modules assigned as attributes nest their weights' names, and are inlined when called."""

    _name_scope: str | None = None
    _sub_modules: Sequence[Module]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "build" in vars(cls):
            cls.build = _scoped(cls.build)  # type: ignore[method-assign]

    def __init__(self, cache: bool = False, grad_inlining_error: str = "error") -> None:
        if cache and self.implements_grad_graph:
            raise ValueError("You cannot use graph caching if you have implemented `build_grad`.")
        if grad_inlining_error not in ("error", "warning", "none"):
            raise ValueError("grad_inlining_error should be one of 'error', 'warning' and 'none'.")
        self.grad_inlining_error = grad_inlining_error
        self.called_graphs_grad_info = _KnownGradients()
        self._variable_factories = NamedVariableFactories()
        self._named_inputs = NamedTensors()
        self._cache = GraphCache() if cache else None
        self._traced: dict[popxl.Graph, tuple[NamedVariableFactories, NamedTensors]] = {}
        self._reset()

    def _reset(self) -> None:
        self._variable_factories._clear()
        self._named_inputs._clear()
        self.aux, self.var_grad = Saved({}), WeightGradients()
        self._outlining = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.implements_grad_graph and not self._outlining:
            message = "`build_grad` has been implemented, but inlining skips it: use `call_module`"
            if self.grad_inlining_error == "error":
                raise Exception(message)
            if self.grad_inlining_error == "warning":
                warnings.warn(message, stacklevel=2)
        return self.build(*args, **kwargs)

    def build_grad(self, *args: Any, **kwargs: Any) -> Any:
        """Override this to write the gradient by hand, from `aux` and into `var_grad`."""
        raise NotImplementedError("This module does not implement `build_grad`.")

    @property
    def implements_grad_graph(self) -> bool:
        return type(self).build_grad is not Module.build_grad

    def __setattr__(self, key: str, value: Any) -> None:
        if isinstance(value, Module):
            value.set_name_scope(key)
            self._declare(key, value._variable_factories, value._named_inputs)
            self.called_graphs_grad_info.add_submap(value.called_graphs_grad_info)
        super().__setattr__(key, value)

    def set_name_scope(self, name: str) -> None:
        self._name_scope = name

    def _declare(self, name: Any, factory: Any, inputs: Any, overwrite: bool = False) -> Any:
        self._variable_factories.insert(name, factory, overwrite)
        self._named_inputs.insert(name, inputs, overwrite)
        return inputs

    def create_graph(
        self, *args: Any, **kwargs: Any
    ) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
        """Trace `build`. Returns recipes for the weights, and the graph that takes them."""
        self._outlining = True
        try:
            graph = (self._cache or popxl.gir()).create_graph(self, *args, **kwargs)
            graph._gradient_by_hand = self.implements_grad_graph
            declared = self._variable_factories.copy(), self._named_inputs.copy()
            factories, inputs = (
                self._traced.setdefault(graph, declared) if self._cache else declared
            )
            known = self.called_graphs_grad_info.consolidate()
            named = GraphWithNamedArgs(graph, inputs.copy(), None, self, self.aux, known)
            return factories.copy(), named
        finally:
            self._reset()

    def create_grad_graph(
        self,
        fwd_graph: GraphWithNamedArgs,
        grads_provided: Iterable[Tensor] | None = None,
        grads_required: Iterable[Tensor] | None = None,
    ) -> GraphWithNamedArgs:
        info = by_hand(self, fwd_graph, grads_provided, grads_required)
        return GraphWithNamedArgs.from_grad_graph(info)

    def call_module(
        self,
        module: Module,
        name: str | None = None,
        autodiff: str = "auto",
        grads_provided: Callable[..., Any] | None = None,
        grads_required: Callable[..., Any] | None = None,
    ) -> Callable[..., tuple[Tensor, ...]]:
        """A function that calls `module` as a graph of its own, so that `build_grad` applies."""

        def call(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
            factories, graph = module.create_graph(*args, **kwargs)
            weights = self.add_variable_inputs(name or type(module).__name__, factories)
            self.called_graphs_grad_info.add_submap(graph.called_graphs_grad_info)
            count = len(graph.graph.outputs)
            if autodiff != "none" and (autodiff != "auto" or module.implements_grad_graph):
                provided, required = (f and f(graph) for f in (grads_provided, grads_required))
                gradient = graph.autodiff(provided, required, method=autodiff)
                self.called_graphs_grad_info.add(graph, gradient)
            return graph.bind(weights).call(*args, **kwargs)[:count]

        return call

    def add_variable_factory(self, variable_f: VariableFactory, name: str | None = None) -> Tensor:
        return self._declare(name or variable_f.name, variable_f, variable_f.create_input())

    def add_variable_input(
        self,
        name: str,
        data_iter: Any,
        dtype: popxl.dtype | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        overwrite: bool = False,
    ) -> Tensor:
        factory = VariableFactory(data_iter, dtype, name, by_ref, replica_grouping)
        return self._declare(name, factory, factory.create_input(), overwrite)

    def add_replica_sharded_variable_input(
        self,
        name: str,
        data_iter: Any,
        dtype: popxl.dtype | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        shard_over: int | None = None,
    ) -> Tensor:
        shards = shard_over or (replica_grouping or popxl.gir().replica_grouping()).group_size
        return self.add_variable_factory(
            VariableFactory(data_iter, dtype, name, by_ref, replica_grouping, shards)
        )

    def add_variable_inputs(
        self, name: str | int, variable_f: NamedVariableFactories, overwrite: bool = False
    ) -> NamedTensors:
        """Take on the weights of a graph that this module calls."""
        inputs = {key: factory.create_input() for key, factory in variable_f.to_dict().items()}
        return self._declare(name, variable_f.copy(), NamedTensors.from_dict(inputs), overwrite)

    @classmethod
    def from_list(cls, sub_modules: Sequence[Module]) -> Module:
        self = cls()
        for i, module in enumerate(sub_modules):
            setattr(self, str(i), module)
        self._sub_modules = sub_modules
        return self

    @classmethod
    def from_variable_factories(cls, inputs: Iterable[VariableFactory]) -> Module:
        self = cls()
        for i, factory in enumerate(inputs):
            setattr(self, str(i), self.add_variable_factory(factory, str(i)))
        return self

    def get(self, key: str | int) -> Any:
        return getattr(self, str(key))

    def __getitem__(self, item: str | int) -> Any:
        return self.get(item)

    def __iter__(self) -> Iterator[Module]:
        return iter(self._sub_modules)
