from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import popxl
from popxl import ReplicaGrouping, Tensor
from popxl.utils import to_numpy

from ..module import Module
from ..named_tensors import NamedTensors
from ..utils import WeightsDict
from ..variable_factory import _Initialiser


class _CutNormal(_Initialiser):
    """A normal of deviation 0.02, cut at two sigma. It follows numpy's global seed."""

    def __call__(self) -> np.ndarray:
        values = np.random.standard_normal(self.shape)
        outside = np.flatnonzero(np.abs(values) > 2)
        while outside.size:
            values.flat[outside] = redrawn = np.random.standard_normal(outside.size)
            outside = outside[np.abs(redrawn) > 2]
        return 0.02 * values


class Linear(Module):
    """x @ weight + bias. The weight is (in, out), the transpose of torch's."""

    def __init__(
        self, out_features: int, bias: bool = True, replica_grouping: ReplicaGrouping | None = None
    ) -> None:
        super().__init__()
        self.out_features, self.bias, self.replica_grouping = out_features, bias, replica_grouping

    def build(self, x: Tensor) -> Tensor:
        declare = partial(
            self.add_variable_input, dtype=x.dtype, replica_grouping=self.replica_grouping
        )
        y = x @ declare("weight", _CutNormal((x.shape[-1], self.out_features)))
        return y + declare("bias", partial(np.zeros, self.out_features)) if self.bias else y

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        weights = WeightsDict({variables.weight: to_numpy(nn_layer.weight, dtype).T})
        if "bias" in variables:
            weights[variables.bias] = to_numpy(nn_layer.bias, dtype)
        return weights
