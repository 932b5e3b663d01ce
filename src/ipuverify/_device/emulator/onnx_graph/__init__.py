"""Runs an ONNX model one node at a time, on every replica at once.

Given a whole graph, ONNX Runtime drops the float16 roundings between its nodes.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import numpy_helper

from .. import SdkError, get_seed, replicas
from ..arithmetic import Fpu, widen
from ..ops import OPS, Call, Spec
from ..replicas import Value
from . import graphcore, standard
from .settings import SessionChoices

# PopART implements these versions of the standard domain.
_OPSETS = range(6, 12)


class _Step(NamedTuple):
    node: onnx.NodeProto
    op: str
    inputs: list[str]
    attributes: dict[str, Any]


class Model:
    """A checked model. `specs` describes every tensor, on one replica."""

    def __init__(self, model: bytes | str, settings: SessionChoices) -> None:
        proto = _read(model)
        self.settings = settings
        self.specs: dict[str, Spec] = {}
        # The shape on the host of each initializer.
        self.weights: dict[str, tuple[int, ...]] = {}
        self._metadata = {entry.key: entry.value for entry in proto.metadata_props}
        self._opset = _opset(proto)
        self._resident: dict[str, Value] = {}  # what lasts from run to run
        self._constants: dict[str, np.ndarray] = {}
        self._steps: list[_Step] = []
        for initializer in proto.graph.initializer:
            self._add_weight(initializer.name, numpy_helper.to_array(initializer))
        self.inputs = [info.name for info in proto.graph.input if info.name not in self.weights]
        for info in proto.graph.input:
            if info.name in self.inputs:
                self.specs[info.name] = standard.spec_of(info.type, f"the input {info.name!r}")
        for node in proto.graph.node:
            with _naming(node):
                self._add_node(node)
        self.read = {name for step in self._steps for name in step.inputs}

    def require(self, outputs: Sequence[str]) -> None:
        for name in (name for name in outputs if name not in self.specs):
            raise SdkError(f"the output {name!r} is not a tensor of the model")

    def is_broadcast(self, name: str) -> bool:
        """Whether every replica is streamed the same data for an input."""
        return self._metadata.get(f"__replicated_stream_mode/{name}") == "0"

    def write(self, name: str, array: np.ndarray) -> None:
        """Gives an initializer new data."""
        spec, count = self.specs[name], self.settings.replicas
        if (array.shape, array.dtype) != (self.weights[name], spec.dtype):
            raise SdkError(
                f"the weight {name!r} is {spec.dtype} of shape {self.weights[name]}, "
                f"not {array.dtype} of shape {array.shape}"
            )
        groups = replicas.from_host(array if array.shape != spec.shape else array[None])
        size = count // len(groups.index)
        self._resident[name] = Value(
            groups.rows, tuple(n for n in groups.index for _ in range(size))
        )

    def run(self, inputs: Mapping[str, np.ndarray], outputs: Sequence[str]) -> list[np.ndarray]:
        """Inputs and outputs have a leading replica axis."""
        seed, settings = get_seed(), self.settings
        noise = np.random.default_rng((seed or 0) % 2**64) if settings.stochastic else None
        # PopTransformer's fp8 ops do not check the range of a scale.
        fpu = Fpu(seed, noise, hardware=settings.hardware, trap=settings.trap, check_scales=False)
        values = {**self._resident, **{name: replicas.from_host(x) for name, x in inputs.items()}}
        for step in self._steps:
            with _naming(step.node):
                values.update(self._apply(step, fpu, values))
        self._resident = {name: values[name] for name in self._resident}
        return [replicas.to_host(values[name], self.specs[name].dtype) for name in outputs]

    def _apply(self, step: _Step, fpu: Fpu, values: Mapping[str, Value]) -> dict[str, Value]:
        specs = [self.specs[name] for name in step.inputs]
        call = Call(fpu, specs, self.specs[step.node.output[0]])
        given = [values[name] for name in step.inputs]
        with np.errstate(all="ignore"):
            out = replicas.apply(step.op, call, given, self.settings.replicas, **step.attributes)
        return dict(zip(step.node.output, out))

    def _add_weight(self, name: str, array: np.ndarray) -> None:
        groups = self._group_count(name)
        if groups > 1 and array.shape[:1] != (groups,):
            raise SdkError(f"the weight {name!r} of shape {array.shape} is not {groups} groups'")
        self.weights[name] = array.shape
        self.specs[name] = Spec(array.shape[groups > 1 :], array.dtype)
        self.write(name, array)
        if groups == 1 and self.settings.constant_weights:
            self._constants[name] = array

    def _group_count(self, name: str) -> int:
        """The type is PopART's CommGroupType: 0 for All, 1 for Consecutive, 3 for None."""
        kind = self._metadata.get(f"__comm_group_type/{name}", "0")
        count = self.settings.replicas
        sizes = {"0": str(count), "1": self._metadata.get(f"__comm_group_size/{name}"), "3": "1"}
        if kind not in sizes:
            raise SdkError(f"the weight {name!r}: group type {kind} is not emulated")
        size = sizes[kind] or "0"
        if not size.isdecimal() or int(size) < 1 or count % int(size):
            raise SdkError(f"the weight {name!r}: {count} replicas make no groups of {size}")
        return count // int(size)

    def _add_node(self, node: onnx.NodeProto) -> None:
        inputs = [name for name in node.input if name]
        specs = [self.specs[name] for name in inputs]
        if node.domain == graphcore.DOMAIN:
            op, attributes = graphcore.lower(node, specs, self.settings)
            outputs = [OPS[op].shape(*specs, **attributes)]
        else:
            outputs = standard.infer(node, self._opset, self.specs, self._constants)
            op, attributes = standard.lower(node, self._opset, specs, outputs, self.settings)
        self.specs.update(zip(node.output, outputs))
        step, first = _Step(node, op, inputs, attributes), node.output[0]
        if op == "kv_cache":
            # Its last output is its state, which is undefined before a reset.
            self._keep(first, np.full(outputs[0].shape, np.nan, outputs[0].dtype))
            self._steps.append(step._replace(inputs=[*inputs, first]))
        elif node.op_type == "Shape":
            self._constants[first] = self._keep(first, np.array(specs[0].shape, np.int64))
        elif node.op_type == "Constant":
            self._constants[first] = self._keep(first, attributes["value"])
        elif node.domain != graphcore.DOMAIN and all(name in self._constants for name in inputs):
            # Folded on the host, as in PopART. Later shapes may depend on the result.
            for name, value in self._apply(step, Fpu(hardware=False), self._resident).items():
                array = replicas.to_host(value, self.specs[name].dtype)[0, ...]
                self._constants[name] = self._keep(name, array)
        else:
            self._steps.append(step)

    def _keep(self, name: str, array: np.ndarray) -> np.ndarray:
        self._resident[name] = Value(widen(array[None]), (0,) * self.settings.replicas)
        return array


@contextlib.contextmanager
def _naming(node: onnx.NodeProto) -> Iterator[None]:
    try:
        yield
    except SdkError as error:
        name = node.name or next(iter(node.output), "")
        raise SdkError(f"{node.op_type} node {name!r}: {error}") from None


def _read(model: bytes | str) -> onnx.ModelProto:
    """`model` is serialised, or names a file."""
    try:
        named = isinstance(model, (str, os.PathLike))
        proto = onnx.load(model) if named else onnx.load_from_string(model)  # type: ignore[arg-type]
        onnx.checker.check_model(proto)
    except (OSError, DecodeError, onnx.checker.ValidationError) as error:
        raise SdkError(f"not a valid ONNX model: {' '.join(str(error).split())}") from None
    return proto


def _opset(proto: onnx.ModelProto) -> int:
    versions = {entry.domain or "ai.onnx": entry.version for entry in proto.opset_import}
    opset = versions.get("ai.onnx", _OPSETS[-1])
    if opset not in _OPSETS:
        raise SdkError(f"the model is of opset {opset}; PopART has {_OPSETS[0]} to {_OPSETS[-1]}")
    if versions.get(graphcore.DOMAIN, 1) != 1:
        raise SdkError(f"{graphcore.DOMAIN} has version 1, not {versions[graphcore.DOMAIN]}")
    return opset
