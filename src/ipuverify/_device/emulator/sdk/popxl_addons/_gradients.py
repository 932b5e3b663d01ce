"""Gradient graphs that a module writes by hand, in `build_grad`."""

from __future__ import annotations

import inspect
from typing import Any, Iterable, Sequence

import popxl
from popxl import Tensor
from popxl.transforms import GradGraphInfo

from .graph import GraphWithNamedArgs

_OUTSIDE = "You can only {} within the `build_graph` method, which autodiff calls."


def _alike(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.meta_shape) == (b.shape, b.meta_shape)


class Saved:
    """A module's `aux`: what `build` leaves for `build_grad`, where tensors become inputs."""

    def __init__(self, values: dict[str, Any], readable: bool = False) -> None:
        self._dict, self._readable = dict(values), readable
        self._inputs: dict[str, Tensor] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        self._dict[key] = value

    def __contains__(self, key: str) -> bool:
        return key in self._dict

    def __getitem__(self, key: str) -> Any:
        if not self._readable:
            raise Exception(_OUTSIDE.format("get items"))
        value = self._dict[key]
        if isinstance(value, Tensor) and key not in self._inputs:
            self._inputs[key] = popxl.graph_input(**value.spec, name=key)
        return self._inputs.get(key, value)


class WeightGradients:
    """A module's `var_grad`: what `build_grad` gives for each of `weights`."""

    def __init__(self, weights: dict[str, Tensor] | None = None) -> None:
        self._weights = weights
        self._dict: dict[str, Tensor] = {}

    def _weight(self, key: str) -> Tensor:
        if self._weights is None:
            raise Exception(_OUTSIDE.format("use `var_grad`"))
        if key not in self._weights:
            raise KeyError(f"Not a variable: {key}. The variables are {list(self._weights)}")
        return self._weights[key]

    def __contains__(self, key: str) -> bool:
        return key in self._dict

    def __getitem__(self, key: str) -> Tensor:
        self._weight(key)
        return self._dict[key]

    def __setitem__(self, key: str, gradient: Tensor) -> None:
        if self._weights is not None and not isinstance(gradient, Tensor):
            raise TypeError(f"Not a tensor: {gradient}")
        if not _alike(self._weight(key), gradient):
            raise ValueError(f"Shape or meta-shape of Tensor does not match variable. See {key}.")
        self._dict[key] = gradient


def _chosen(given: Iterable[Tensor] | None, among: Sequence[Tensor], name: str, role: str) -> Any:
    tensors = list(among if given is None else given)
    if not set(tensors) <= set(among):
        raise ValueError(f"A Tensor specified in `{name}` is not a {role} of `fwd_graph`")
    if given is not None and len(set(tensors)) < len(tensors):
        raise ValueError(f"A Tensor has been specified more than once in `{name}`")
    return tensors


def by_hand(
    module: Any, forward: GraphWithNamedArgs, grads_provided: Any, grads_required: Any
) -> GradGraphInfo:
    """Trace `build_grad`. It returns the gradients of activations; those of weights follow."""
    parameters = inspect.signature(module.build_grad).parameters.values()
    if any(p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters):
        raise TypeError(
            "The `build_grad` method signature must only have a fixed number of positional "
            "parameters as inputs."
        )
    provided = _chosen(grads_provided, forward.graph.outputs, "grads_provided", "output")
    required = _chosen(grads_required, forward.graph.inputs, "grads_required", "input")
    names = {t: name for name, t in forward.args.to_dict().items()}
    saved = module.aux = Saved(forward._aux._dict, readable=True)
    gradients = module.var_grad = WeightGradients(forward.args.to_dict())
    try:
        graph = popxl.gir().create_graph(module.build_grad, *provided)
    finally:
        module._reset()
    activations, weights = ([t for t in required if (t in names) == kind] for kind in (False, True))
    absent = [names[t] for t in weights if names[t] not in gradients]
    if absent:
        raise Exception(f"Not all variable gradients have been specified in var_grad: {absent}")
    if len(graph.outputs) > len(activations):
        raise Exception(f"Too many outputs in the grad graph: {len(activations)} are required")
    if len(graph.outputs) < len(activations):
        raise Exception(
            "Not all forward graph inputs have been specified as its gradient's outputs"
        )
    for i, (gradient, t) in enumerate(zip(graph.outputs, activations)):
        if not _alike(gradient, t):
            raise ValueError(f"Shape or meta-shape of output Tensor at position {i} is not {t}'s")
    graph._outputs.extend(gradients[names[t]] for t in weights)
    forward.graph._outputs.extend(t for t in saved._dict.values() if isinstance(t, Tensor))
    used = [saved._dict[key] for key in saved._inputs]
    return GradGraphInfo._create(forward.graph, graph, provided, used, activations + weights)
