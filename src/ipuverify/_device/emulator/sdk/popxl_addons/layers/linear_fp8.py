from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import popxl
from popxl import ReplicaGrouping, Tensor, ops

from ipuverify._device.emulator.unimplemented import missing

from ..ops import fp8_amax_scale
from .linear import Linear, _CutNormal


class LinearFP8(Linear):
    """A linear layer whose matmuls take fp8: 143 for activations and weights, 152 for gradients."""

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        scale_metric: str = "amax",
        scale: int = 0,
        replica_grouping: ReplicaGrouping | None = None,
    ) -> None:
        super().__init__(out_features, bias, replica_grouping)
        metrics: dict[str, Any] = {
            "amax": fp8_amax_scale,
            "mse": missing("popxl_addons.ops.fp8_mse_scale.fp8_mse_scale"),
            "manual_scale": lambda t, dtype: popxl.constant(scale),
        }
        if scale_metric not in metrics:
            raise ValueError(f"scale_metric must be one of {list(metrics)}, not {scale_metric!r}")
        self.scale_metric, self.scale, self.fp8_scale = scale_metric, scale, metrics[scale_metric]

    def build(self, x: Tensor) -> Tensor:
        declare = partial(
            self.add_variable_input, dtype=x.dtype, replica_grouping=self.replica_grouping
        )
        weight = declare("weight", _CutNormal((x.shape[-1], self.out_features)))
        operands = []
        for name, t in (("x", x), ("w", weight)):
            scale = self.aux[f"{name}_log2scale"] = self.fp8_scale(t, popxl.float8_143)
            codes = self.aux[f"{name}_fp8"] = ops.pow2scale_cast_to_fp8(t, scale, popxl.float8_143)
            operands += [codes, scale]
        y = ops.cast(_product(*operands), x.dtype)
        return y + declare("bias", partial(np.zeros, self.out_features)) if self.bias else y

    def build_grad(self, dLdy: Tensor) -> Tensor:
        scale = ops.clip(self.fp8_scale(dLdy, popxl.float8_152) - 3, -31, 31)
        dy, aux = ops.pow2scale_cast_to_fp8(dLdy, scale, popxl.float8_152), self.aux
        self.var_grad["weight"] = _product(aux["x_fp8"].T, aux["x_log2scale"], dy, scale)
        if self.bias:
            self.var_grad["bias"] = ops.sum(dLdy, 0)
        return _product(dy, scale, aux["w_fp8"].T, aux["w_log2scale"])


def _product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    return ops.matmul_pow2scaled(a, b, -(a_scale + b_scale))
