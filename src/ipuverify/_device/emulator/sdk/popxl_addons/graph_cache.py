"""Tracing a function once for each kind of arguments."""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any, Callable

import popxl
from popxl.context import get_current_context

from .graph import BoundGraph, GraphWithNamedArgs


def _key(x: Any) -> Any:
    if isinstance(x, popxl.Tensor):
        return x.spec
    if isinstance(x, (BoundGraph, GraphWithNamedArgs)):
        return id(x.graph), _key(x.args if isinstance(x, BoundGraph) else None)
    if isinstance(x, (tuple, list, dict)):
        return tuple((k, _key(v)) for k, v in (x.items() if isinstance(x, dict) else enumerate(x)))
    return x if type(x).__hash__ is object.__hash__ else (type(x), hash(x))


class GraphCache:
    def __init__(self) -> None:
        self._graphs: Any = weakref.WeakValueDictionary()

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> popxl.Graph:
        context = get_current_context()
        bound = inspect.signature(fn).bind(*args, **kwargs)
        bound.apply_defaults()
        key = context.ir.id, context.ipu_id, context.io_tile_set, _key([fn, dict(bound.arguments)])
        if key not in self._graphs:
            self._graphs[key] = context.ir.create_graph(fn, *args, **kwargs)
        return self._graphs[key]


def function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Make calls of `fn` call a cached graph."""
    cache = GraphCache()
    return functools.wraps(fn)(lambda *args: popxl.ops.call(cache.create_graph(fn, *args), *args))
