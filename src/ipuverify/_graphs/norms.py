"""Norms over the last axis."""

from __future__ import annotations

from functools import partial

import numpy as np
import popxl
import popxl_addons as addons
from popxl import ops

from ipuverify._graphs.weights import Built


class RMSNorm(addons.Module):
    """Returns the stages, of which the first is the output."""

    STAGES = ("y", "mean_square", "normed")

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def build(self, x: popxl.Tensor) -> tuple[popxl.Tensor, ...]:
        gain = self.add_variable_input("gain", partial(np.ones, x.shape[-1]), x.dtype)
        # In float16 the squares would overflow from 256 up, and epsilon could round to zero.
        wide = ops.cast(x, popxl.float32)
        mean_square = ops.mean(wide * wide, -1, keepdims=True)
        normed = ops.cast(wide / ops.sqrt(mean_square + self.eps), x.dtype)
        return normed * gain, mean_square, normed


def rms_norm(x: popxl.Tensor, *, eps: float) -> Built:
    factories, graph = RMSNorm(eps).create_graph(x)
    variables = factories.init_zero()
    stages = dict(zip(RMSNorm.STAGES, graph.bind(variables).call(x)))
    return stages, lambda weights: {variables.gain: weights["gain"]}
