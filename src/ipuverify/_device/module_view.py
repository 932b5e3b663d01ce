"""Whole weights that also read as a torch module, which is what an `hf_mapping` wants."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Dict

import numpy as np


class Weights(Dict[str, np.ndarray]):
    """`weights["up.weight"]` is an array, and `weights.up.weight` a parameter with its values.

    torch is loaded only for the second form, and is then the builder's own.
    """

    @functools.cached_property
    def _module(self) -> Any:
        torch = importlib.import_module("torch")
        tensors = {name: torch.tensor(array) for name, array in self.items()}
        return _module_of(torch.nn, tensors)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._module, name)

    def __missing__(self, key: object) -> Any:
        if isinstance(key, int):
            return self._module[key]
        raise KeyError(key)


def _module_of(nn: Any, tensors: dict[str, Any]) -> Any:
    own = {name: tensor for name, tensor in tensors.items() if "." not in name}
    inner: dict[str, dict[str, Any]] = {}
    for name in (name for name in tensors if name not in own):
        child, _, rest = name.partition(".")
        inner.setdefault(child, {})[rest] = tensors[name]
    if inner and not own and all(map(str.isdigit, inner)):
        places = range(1 + max(map(int, inner)))
        return nn.ModuleList(_module_of(nn, inner.get(str(place), {})) for place in places)
    module = nn.Module()
    for name, tensor in own.items():
        module.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    for name, children in inner.items():
        module.add_module(name, _module_of(nn, children))
    if "weight" in own and "bias" not in own:
        module.register_parameter("bias", None)
    return module
