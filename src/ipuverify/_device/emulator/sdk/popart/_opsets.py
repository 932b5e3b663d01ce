"""`builder.aiOnnx` and `builder.aiGraphcore`: a method for each op, made from its description."""

from __future__ import annotations

import functools
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ._options import CommGroup
from ._tensors import dtype_named

if TYPE_CHECKING:
    from ._builder import Builder

_REQUIRED = Parameter.empty
# Python or C++ reserves these ops' own names.
_RENAMED = {f"logical_{name.lower()}": name for name in ("And", "If", "Not", "Or", "Xor")}
_ATTRIBUTE_NAMES = {
    "collectiveOperator": "__collectiveOperator",
    "commGroup": "__collectiveCommGroup",
}
_FLOAT_ATTRIBUTES = ("epsilon", "scale")


class _Method(NamedTuple):
    op_type: str
    parameters: dict[str, Any]  # in order, with their defaults; None leaves an attribute out
    outputs: int = 1
    floats: tuple[str, ...] = _FLOAT_ATTRIBUTES  # where Python may pass an int for a float


def _graphcore(op_type: str, outputs: int = 1, **attributes: Any) -> _Method:
    return _Method(op_type, {"args": _REQUIRED, **attributes, "debugContext": ""}, outputs)


_WINDOW = {"axes": _REQUIRED, "sizes": _REQUIRED, "noOverlap": 0}
_PLAIN = "BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Detach Gelu GeluErf Nop Round Swish"
_GRAPHCORE = {
    method.op_type.lower(): method
    for method in (
        *map(_graphcore, _PLAIN.split()),
        _graphcore("Call", num_outputs=_REQUIRED, callee=_REQUIRED),
        _graphcore("DynamicSlice", 1, **_WINDOW),
        _graphcore("DynamicUpdate", 1, **_WINDOW),
        _graphcore("GroupedGather", axis=0, group_size=1),
        _graphcore("GroupNormalization", 3, num_groups=_REQUIRED, epsilon=1e-5),
        _Method(
            "PrintTensor", {"args": _REQUIRED, "print_gradient": 1, "debugContext": "", "title": ""}
        ),
        _graphcore("ReplicatedAllReduce", collectiveOperator=None, commGroup=None),
        _graphcore("Scale", scale=_REQUIRED),
        _graphcore("Slice", ends=_REQUIRED, starts=_REQUIRED, axes=_REQUIRED),
    )
}


@functools.lru_cache(maxsize=None)
def _standard(name: str, version: int) -> _Method | None:
    """As PopART generates it: the required attributes come first, and each kind is sorted."""
    schemas = onnx.defs.get_all_schemas_with_history()
    names = {each.name for each in schemas if not each.domain and each.since_version <= version}
    op_type = _RENAMED.get(name) or next((each for each in names if each.lower() == name), None)
    if op_type is None:
        return None
    schema = onnx.defs.get_schema(op_type, version)
    parameters: dict[str, Any] = {"args": _REQUIRED} if schema.max_input else {}
    if schema.min_output != schema.max_output:
        parameters["num_outputs"] = _REQUIRED
    attributes = {key: each for key, each in schema.attributes.items() if key != "auto_pad"}
    for key in sorted(attributes, key=lambda key: (not attributes[key].required, key)):
        parameters[key] = _REQUIRED if attributes[key].required else None
    if op_type == "Constant" and "sparse_value" in attributes:
        parameters = {"value": _REQUIRED, "is_value_sparse": False}
    floats = (key for key, each in attributes.items() if each.type == each.type.FLOAT)
    return _Method(op_type, {**parameters, "debugContext": ""}, schema.min_output, tuple(floats))


def _attribute(method: _Method, name: str, value: Any) -> onnx.AttributeProto:
    if name in method.floats:
        value = float(value)
    elif name == "to":
        value = helper.np_dtype_to_tensor_dtype(dtype_named(value))
    elif name == "value":
        value = numpy_helper.from_array(np.asarray(value))
    elif isinstance(value, CommGroup):
        value = [value.type.value, value.replicaGroupSize]
    elif name == "collectiveOperator":
        value = value.value
    return helper.make_attribute(_ATTRIBUTE_NAMES.get(name, name), getattr(value, "_graph", value))


class _Opset:
    domain: str
    version: int

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def _method(self, name: str) -> _Method | None:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = None if name.startswith("_") else self._method(name)
        if method is None:
            raise AttributeError(
                f"{type(self).__name__}.{name} does not exist or is not implemented by the emulator"
            )
        return functools.partial(self._add, method)

    def _add(self, method: _Method, /, *args: Any, **named: Any) -> str | list[str]:
        kind = Parameter.POSITIONAL_OR_KEYWORD
        takes = [Parameter(key, kind, default=value) for key, value in method.parameters.items()]
        bound = Signature(takes).bind(*args, **named)
        bound.apply_defaults()
        given = dict(bound.arguments)
        if given.pop("is_value_sparse", False):
            raise NotImplementedError("the emulator has no sparse constants")
        inputs, name = given.pop("args", []), given.pop("debugContext")
        count = given.pop("num_outputs", method.outputs)
        attributes = [
            _attribute(method, key, value)
            for key, value in given.items()
            if value is not None and not (isinstance(value, (list, tuple)) and not value)
        ]
        ids = self._builder._add_node(method.op_type, self.domain, inputs, attributes, count, name)
        return ids if count > 1 or "num_outputs" in method.parameters else ids[0]


class AiOnnx(_Opset):
    domain = ""

    def __init__(self, builder: Builder, version: int) -> None:
        super().__init__(builder)
        self.version = version

    def _method(self, name: str) -> _Method | None:
        return _standard(name, self.version)


class AiGraphcore(_Opset):
    domain, version = "ai.graphcore", 1

    def _method(self, name: str) -> _Method | None:
        return _GRAPHCORE.get(name)
