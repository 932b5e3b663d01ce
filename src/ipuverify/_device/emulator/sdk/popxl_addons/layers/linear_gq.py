from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import popxl
from popxl import ReplicaGrouping, Tensor
from popxl.utils import to_numpy

from ..module import Module
from ..named_tensors import NamedTensors
from ..ops.group_quantize_decompress import group_quantize_compress_numpy, group_quantize_decompress
from ..utils import WeightsDict

_PARTS = ("weight_compressed", "weight_decompression_scale", "weight_decompression_bias")


class LinearGQ(Module):
    """A linear layer whose (in, out) weight has 4 bits, in groups along `dim`. It starts at 0."""

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        replica_grouping: ReplicaGrouping | None = None,
        group_size: int = 0,
        dim: int = -1,
    ) -> None:
        super().__init__()
        self.out_features, self.bias, self.replica_grouping = out_features, bias, replica_grouping
        self.group_size, self.dim = group_size, dim

    def build(self, x: Tensor) -> Tensor:
        def declare(name: str, shape: Any, dtype: popxl.dtype = x.dtype) -> Tensor:
            zeros = partial(np.zeros, shape)
            return self.add_variable_input(name, zeros, dtype, False, self.replica_grouping)

        sizes = [x.shape[-1], self.out_features]
        groups = sizes.pop(self.dim) // self.group_size
        codes = declare(_PARTS[0], (*sizes, groups, self.group_size // 4), popxl.uint16)
        scale, bias = (declare(name, (*sizes, groups, 1)) for name in _PARTS[1:])
        y = x @ group_quantize_decompress(codes, scale, bias, self.dim)
        return y + declare("bias", self.out_features) if self.bias else y

    @staticmethod
    def torch_mapping(
        variables: NamedTensors,
        nn_layer: Any,
        dtype: popxl.dtype = popxl.float32,
        group_size: int = 64,
        dim: int = -1,
    ) -> WeightsDict:
        parts = group_quantize_compress_numpy(to_numpy(nn_layer.weight).T, group_size, dim)
        weights = WeightsDict({variables[name]: data for name, data in zip(_PARTS, parts)})
        if "bias" in variables:
            weights[variables.bias] = to_numpy(nn_layer.bias, dtype)
        return weights
