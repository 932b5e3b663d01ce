from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl.utils import to_numpy

from ..module import Module
from ..named_tensors import NamedTensors
from ..utils import WeightsDict


def _gain_and_bias(
    layer: Module, x: Tensor, grouping: ReplicaGrouping | None
) -> tuple[Tensor, Tensor]:
    declare = partial(layer.add_variable_input, dtype=x.dtype, replica_grouping=grouping)
    gain = declare("weight", partial(np.ones, x.shape[1]))
    return gain, declare("bias", partial(np.zeros, x.shape[1]))


class _Norm(Module):
    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        pairs = (variables.weight, nn_layer.weight), (variables.bias, nn_layer.bias)
        return WeightsDict({t: to_numpy(data, dtype).reshape(t.shape) for t, data in pairs})


class LayerNorm(_Norm):
    def build(self, x: Tensor, eps: float = 1e-5) -> Tensor:
        if x.rank != 2:
            raise ValueError(f"The input tensor must be of shape N x C, not {x.shape}.")
        return ops.layer_norm(x, *_gain_and_bias(self, x, None), eps)
