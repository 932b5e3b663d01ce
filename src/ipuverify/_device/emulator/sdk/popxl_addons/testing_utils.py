"""Running one module on one replica."""

from __future__ import annotations

from typing import Any

import numpy as np
import popxl

from ipuverify._device.emulator.unimplemented import missing

from .module import Module
from .ops import host_store

ops_of_type = missing("popxl_addons.testing_utils.ops_of_type")


class TensorInput:
    """Marks an argument of `run_module` that is to be a tensor."""

    def __init__(self, data: Any, dtype: popxl.dtype | None = None) -> None:
        self.data, self.dtype = data, dtype


def _as_tensor(x: Any) -> Any:
    if not isinstance(x, TensorInput):
        return x
    return popxl.variable(x.data, x.dtype or popxl.dtype.as_dtype(x.data))


def run_module(module: Module, *args: Any, weights: Any = None, **kwargs: Any) -> list[np.ndarray]:
    """`weights` maps the module's variables to their data."""
    ir = popxl.Ir()
    with ir.main_graph:
        given, named = list(map(_as_tensor, args)), {k: _as_tensor(v) for k, v in kwargs.items()}
        factories, graph = module.create_graph(*given, **named)
        variables = factories.init()
        tensors = [x for x in given if isinstance(x, popxl.Tensor)]
        streams = [host_store(t) for t in graph.bind(variables).call(*tensors)]
    with popxl.Session(ir, "ipu_hw") as session:
        if weights:
            session.write_variables_data(weights(variables) if callable(weights) else weights)
        outputs = session.run()
    return [outputs[stream] for stream in streams]
