"""Llama's RMS norm and tensor-parallel MLP, of the nodes that PopTransformer makes them of."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from ipuverify._device.graphs.poprt.builder import Built, Graph
from ipuverify._device.graphs.poprt.ops import all_reduce, custom, fp8_cast, fp8_product
from ipuverify._device.worker.program import Arrays

# The axis of each [out, in] weight that is cut over the shards.
_CUT = {"gate": 0, "up": 0, "down": 1}


def rms_norm(graph: Graph, x: str, *, eps: float) -> Built:
    """Unlike Llama's own, it rounds 1 / rms to the dtype of x before multiplying by it."""
    gain = graph.variable("gain", graph.shape(x)[-1:], graph.dtype(x))
    wide = graph.cast(x, np.float32)
    mean_square = graph.op("ReduceMean", graph.op("Mul", wide, wide), axes=[-1])
    rms = graph.op("Sqrt", graph.op("Add", mean_square, graph.constant(eps, np.float32)))
    normed = graph.op("Mul", x, graph.cast(graph.op("Reciprocal", rms), graph.dtype(x)))
    outputs = {"y": graph.op("Mul", normed, gain), "mean_square": mean_square, "normed": normed}
    return outputs, lambda weights: {gain: weights["gain"]}


class _Mlp:
    """The MLP with plain weights. Subclasses store and multiply by them differently."""

    def __init__(self, graph: Graph, shards: int) -> None:
        self.graph, self.shards = graph, shards
        self.stages: dict[str, str] = {}
        self._sources: dict[str, Callable[[Arrays], np.ndarray]] = {}

    def build(self, x: str, intermediate: int) -> Built:
        graph, width = self.graph, -(-intermediate // self.shards)
        fed = self.operand("x", x)
        gate, up = self.linear("gate", fed, width), self.linear("up", fed, width)
        activated = custom(graph, "Swish", gate)
        product = graph.op("Mul", up, activated)
        y = partial = self.linear("down", self.operand("product", product), graph.shape(x)[-1])
        if self.shards > 1:
            y = all_reduce(graph, partial, stride=1, group_size=self.shards)
        self.stages.update(
            gate_proj=gate, up_proj=up, activated=activated, product=product, partial=partial
        )
        # Padded stages match no stage of the reference.
        outputs = {"y": y, **({} if intermediate % self.shards else self.stages)}
        return outputs, lambda weights: {v: data(weights) for v, data in self._sources.items()}

    def operand(self, name: str, x: str) -> str:
        """An activation in the form that `linear` takes."""
        return x

    def linear(self, name: str, x: str, width: int) -> str:
        return self.graph.op("MatMul", x, self.matrix(name, name, x, width, self.graph.dtype(x)))

    def matrix(self, name: str, source: str, x: str, width: int, dtype: Any) -> str:
        """The [in, out] variable by which x is multiplied."""
        shape = [self.graph.shape(x)[-1], width]
        return self.shard(source, shape, dtype, lambda weights: weights[source].T, 1 - _CUT[name])

    def shard(
        self,
        name: str,
        shape: list[int],
        dtype: Any,
        whole: Callable[[Arrays], np.ndarray],
        axis: int | None,
    ) -> str:
        """A variable that holds a block of `axis`, or with None the whole."""
        if axis is None or self.shards == 1:
            variable = self.graph.variable(name, shape, dtype)
            self._sources[variable] = whole
        else:
            variable = self.graph.variable(name, shape, dtype, per_replica=True)
            self._sources[variable] = lambda w: self.graph.cut(whole(w), self.shards, axis)
        return variable


class _Int4Mlp(_Mlp):
    def linear(self, name: str, x: str, width: int) -> str:
        codes, scale = f"{name}_codes", f"{name}_scale"
        shape = [width, self.graph.shape(x)[-1] // 2]
        packed = self.shard(codes, shape, np.int8, lambda weights: weights[codes], _CUT[name])
        # There is a scale for each output, so the shards of `down` all have the same ones.
        axis = 0 if _CUT[name] == 0 else None
        scales = self.shard(scale, [width], np.float16, lambda weights: weights[scale], axis)
        weight = custom(self.graph, "Int4ToHalf", packed, scales, x, axis=1, remap=1)
        return self.graph.op("MatMul", x, weight)


class _Fp8WeightMlp(_Mlp):
    def __init__(self, graph: Graph, shards: int, scale: int) -> None:
        super().__init__(graph, shards)
        self.scale = scale

    def linear(self, name: str, x: str, width: int) -> str:
        codes = self.matrix(name, f"{name}_codes", x, width, np.uint8)
        return fp8_product(self.graph, x, codes, ("F143", "F143"), (self.scale, self.scale))


class _Fp8Mlp(_Fp8WeightMlp):
    def operand(self, name: str, x: str) -> str:
        self.stages[f"{name}_codes"] = fp8_cast(self.graph, x, fp8_format="F143", scale=self.scale)
        return self.stages[f"{name}_codes"]


def gated_mlp(graph: Graph, x: str, *, intermediate: int, shards: int) -> Built:
    return _Mlp(graph, shards).build(x, intermediate)


def int4_mlp(graph: Graph, x: str, *, intermediate: int, shards: int) -> Built:
    return _Int4Mlp(graph, shards).build(x, intermediate)


def fp8_weight_mlp(graph: Graph, x: str, *, intermediate: int, shards: int, scale: int) -> Built:
    return _Fp8WeightMlp(graph, shards, scale).build(x, intermediate)


def fp8_mlp(graph: Graph, x: str, *, intermediate: int, shards: int, scale: int) -> Built:
    return _Fp8Mlp(graph, shards, scale).build(x, intermediate)
