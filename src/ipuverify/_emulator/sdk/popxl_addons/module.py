"""Layers that declare their own weights."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterable, Iterator, Sequence

import popxl
from popxl import ReplicaGrouping, Tensor

from .graph import GraphWithNamedArgs
from .named_tensors import NamedTensors
from .variable_factory import NamedVariableFactories, VariableFactory


def _scoped(build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build)
    def in_scope(self: Module, *args: Any, **kwargs: Any) -> Any:
        scope = self._name_scope
        with popxl.name_scope(scope) if scope else contextlib.nullcontext():
            return build(self, *args, **kwargs)

    return in_scope


class Module(popxl.Module):
    """Modules assigned as attributes nest their weights' names, and are inlined when called."""

    _name_scope: str | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "build" in vars(cls):
            cls.build = _scoped(cls.build)  # type: ignore[method-assign]

    def __init__(self, cache: bool = False, grad_inlining_error: str = "error") -> None:
        self._variable_factories = NamedVariableFactories()
        self._named_inputs = NamedTensors()

    @property
    def implements_grad_graph(self) -> bool:
        return False

    def __setattr__(self, key: str, value: Any) -> None:
        if isinstance(value, Module):
            value.set_name_scope(key)
            self._declare(key, value._variable_factories, value._named_inputs)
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
        try:
            graph = popxl.gir().create_graph(self, *args, **kwargs)
            named = GraphWithNamedArgs(graph, self._named_inputs.copy(), from_module=self)
            return self._variable_factories.copy(), named
        finally:
            self._variable_factories._clear()
            self._named_inputs._clear()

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
