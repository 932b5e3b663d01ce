"""The linear and normalisation layers."""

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


def _cut_normal(shape: tuple[int, ...]) -> np.ndarray:
    """A normal of deviation 0.02, cut at two sigma. It follows numpy's global seed."""
    values = np.random.standard_normal(shape)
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
        y = x @ declare("weight", partial(_cut_normal, (x.shape[-1], self.out_features)))
        return y + declare("bias", partial(np.zeros, self.out_features)) if self.bias else y

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        weights = WeightsDict({variables.weight: to_numpy(nn_layer.weight, dtype).T})
        if "bias" in variables:
            weights[variables.bias] = to_numpy(nn_layer.bias, dtype)
        return weights


def _gain_and_bias(
    layer: Module, x: Tensor, grouping: ReplicaGrouping | None
) -> tuple[Tensor, Tensor]:
    declare = partial(layer.add_variable_input, dtype=x.dtype, replica_grouping=grouping)
    channels = x.shape[1]
    return declare("weight", partial(np.ones, channels)), declare(
        "bias", partial(np.zeros, channels)
    )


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


class GroupNorm(_Norm):
    def __init__(
        self,
        num_groups: int,
        replica_grouping: ReplicaGrouping | None = None,
        eps: float = 1e-5,
        cache: bool = False,
    ) -> None:
        super().__init__(cache)
        self.num_groups, self.replica_grouping, self.eps = num_groups, replica_grouping, eps

    def build(self, x: Tensor) -> Tensor:
        self.weight, self.bias = _gain_and_bias(self, x, self.replica_grouping)
        return ops.group_norm(x, self.weight, self.bias, self.num_groups, self.eps)
