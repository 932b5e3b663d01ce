"""Telling a capture what the machine computes."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import weakref
from typing import Any, Iterator, Sequence

import numpy as np

from ipuverify._device.emulator import fp8
from ipuverify._device.emulator.capturing import (
    CapturedTensor,
    CaptureWriter,
    PathStep,
    TensorOrigin,
    TensorRole,
)
from ipuverify._device.emulator.ops import OPS
from ipuverify._device.emulator.replicas import Value
from ipuverify._device.emulator.sites import Site

from ._recording import Node
from .graph import Graph
from .tensor import Tensor, Variable

_ROLES = {"host_load": TensorRole.INPUT, "host_store": TensorRole.RESULT}
_GATHERS = ("all_gather", "all_gather_strided")
# What the SDK adds to a name to make it unique.
_SUFFIXES = re.compile(r"_subgraph\(\d+\)|__t\d+")


def _plain(value: Any) -> Any:
    """An attribute as JSON holds it, or None."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, (tuple, list)):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype):
        return _dtype_name(value)
    return value if isinstance(value, (int, float, str)) else None


def _dtype_name(dtype: np.dtype) -> str:
    return dtype.names[0] if dtype.names else dtype.name


def _is_exact(node: Node) -> bool:
    if node.op not in OPS or node.op in _GATHERS or node.attributes.get("operator") == "local":
        return True
    return OPS[node.op].kind == "exact"


class Witness:
    """Follows one machine's values by identity, which calls, loops and buffers all preserve."""

    def __init__(self, writer: CaptureWriter, main: Graph) -> None:
        self.writer = writer
        self._kept: weakref.WeakKeyDictionary[Value, CapturedTensor] = weakref.WeakKeyDictionary()
        self._path: tuple[PathStep, ...] = ()
        self._turns: collections.Counter[tuple[PathStep, ...]] = collections.Counter()
        nodes = (node for graph in main._reachable() for node in graph._nodes)
        self._call_sites = collections.Counter(graph for node in nodes for graph in node.graphs)

    def begin_run(self) -> None:
        self._turns.clear()

    @contextlib.contextmanager
    def inside(self, node: Node, graph: Graph) -> Iterator[None]:
        """While `node` runs `graph`."""
        outer = self._path
        step = PathStep(_SUFFIXES.sub("", graph.name))
        scoped = (*outer, *map(PathStep, node.site.scopes))
        if node.op == "repeat" or self._call_sites[graph] > 1:
            self._turns[(*scoped, step)] += 1
            step = step._replace(turn=self._turns[(*scoped, step)] - 1)
        self._path = (*scoped, step)
        try:
            yield
        finally:
            self._path = outer

    def made(self, node: Node, inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
        """Keep an op's outputs. Returns the values to go on with, each an object of its own."""
        stream = node.attributes.get("stream")
        tensors = node.outputs or node.inputs  # a store's output is what it stores
        ids = tuple(self._id(value, t) for value, t in zip(inputs, self._described(node, inputs)))
        attributes = {key: _plain(value) for key, value in node.attributes.items()}
        return [
            self._keep(
                value,
                t,
                node.site,
                op=node.op,
                name=stream.tensor_id if stream else t.name,
                role=_ROLES.get(node.op, TensorRole.COMPUTED),
                inputs=ids,
                output=number,
                exact=_is_exact(node),
                attributes={key: value for key, value in attributes.items() if value is not None},
            )
            for number, (value, t) in enumerate(zip(outputs, tensors))
        ]

    def _described(self, node: Node, inputs: Sequence[Value]) -> Sequence[Tensor]:
        """A tensor with each input's dtype. A remote op's inputs are entries, then the offset."""
        if node.op in ("remote_load", "remote_store"):
            return [(node.outputs or node.inputs)[0]] * (len(inputs) - 1) + [node.inputs[-1]]
        return node.inputs

    def written_through(
        self, view: Node, source: Tensor, old: Value, part: Value, new: Value
    ) -> Value:
        """Keep what `source` became when an in-place op wrote `part` to a view of it."""
        inputs = self._id(old, source), self._id(part, source)
        origin: Any = {"op": "write_through", "name": source.name, "exact": True}
        return self._keep(new, source, view.site, inputs=inputs, **origin)

    def updated(self, t: Variable, value: Value) -> None:
        inputs = (self._id(value, t),)
        origin: Any = {"op": "updated_variable", "name": t.name, "role": TensorRole.RESULT}
        self._keep(value, t, t._site._replace(scopes=()), inputs=inputs, exact=True, **origin)

    def _id(self, value: Value, t: Tensor) -> int:
        """Variables and constants are kept when they are first read."""
        if value not in self._kept:
            holder = value.holder
            if holder is None:
                origin = TensorOrigin("earlier", t.name, TensorRole.EARLIER, exact=True)
            elif isinstance(holder, Variable):
                site = holder._site._replace(scopes=())
                origin = self._origin(site, "variable", holder.name, role=TensorRole.VARIABLE)
            else:
                origin = self._origin(
                    holder._site, "constant", holder.name, role=TensorRole.CONSTANT
                )
            self._kept[value] = self._add(origin, value, t)
        return self._kept[value].id

    def _origin(self, site: Site, op: str, name: str, **rest: Any) -> TensorOrigin:
        sources = tuple(line._replace(file=_absolute(line.file)) for line in site.sources)
        path = (*self._path, *map(PathStep, site.scopes))
        name = _SUFFIXES.sub("", name)
        if rest.get("role", TensorRole.COMPUTED) is TensorRole.COMPUTED:
            name = name.rpartition("/")[2]  # less its name scopes, which are in the path
        return TensorOrigin(op, name, sources=sources, path=path, gradient=site.gradient, **rest)

    def _keep(self, value: Value, t: Tensor, site: Site, **how: Any) -> Value:
        origin, own = self._origin(site, **how), Value(value.rows, value.index)
        if value in self._kept:
            self._kept[own] = self.writer.again(origin, self._kept[value])
        else:
            self._kept[own] = self._add(origin, value, t)
        return own

    def _add(self, origin: TensorOrigin, value: Value, t: Tensor) -> CapturedTensor:
        dtype, rows = t._spec.dtype, value.rows
        if dtype in fp8.FORMATS:
            rows = fp8.decode(rows, dtype)
        return self.writer.add(origin, rows, _dtype_name(dtype), value.index)


def _absolute(file: str) -> str:
    """Python 3.8 names a script as it was typed. `<stdin>` and its like are no files."""
    return file if file.startswith("<") else os.path.abspath(file)
