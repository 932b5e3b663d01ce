"""Tables that a converted file works out, and that its original stores, such as rotary cosines.

The file may round on the way, where the original has no step to allow for that.
"""

from collections.abc import Iterator, Mapping

import onnx
import torch
from torch import Tensor

from ipuverify._device.onnx_protos import read_by
from ipuverify._jobs.onnx.files import CONSTANTS, MOVERS, LoadedFile
from ipuverify._jobs.onnx.reading import Interpreter

# Two roundings to float16: of a constant's ingredients by the exporter, and of the constant itself.
_ROUNDED_TWICE = 2 * 2.0**-11


def worked_out(
    converted: LoadedFile, values: Mapping[str, Tensor], stored: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """For each of the `stored` tables that the file makes to within rounding, the file's values."""
    for node in converted.nodes:
        made = values[node.output[0]]
        computes = node.op_type not in {*MOVERS, *CONSTANTS, "Cast"}
        if not computes or node.output[0] in converted.varying or not made.is_floating_point():
            continue
        alike = {
            name: table
            for name, table in stored.items()
            if table.is_floating_point() and table.numel() == made.numel() > 1
        }
        allowed = _allowed(converted, node, values) if alike else torch.empty(0)
        for name, table in alike.items():
            if ((table.flatten().double() - made.flatten()).abs() <= allowed).all():
                yield name, made.to(table.dtype, copy=True).reshape(table.shape)


def _allowed(file: LoadedFile, last: onnx.NodeProto, values: Mapping[str, Tensor]) -> Tensor:
    """How far each element of a node's result moves, if it and its constants are rounded."""
    wanted = {last.output[0]}
    nodes: list[onnx.NodeProto] = []
    for node in reversed(file.nodes):
        computes_floats = node.op_type not in CONSTANTS and _is_float(values, node.output[0])
        if computes_floats and wanted.intersection(node.output):
            wanted.update(read_by(node))
            nodes.insert(0, node)

    def result(factor: float) -> Tensor:
        reading = Interpreter(file.model, lambda primitive: primitive.run(torch.float32))
        moved = {name: values[name].float() * factor for name in wanted if _is_float(values, name)}
        own = {**values, **moved}
        for node in nodes:
            reading.step(node, own)
        return own[last.output[0]].flatten()

    below, plain, above = (result(1 + sign * _ROUNDED_TWICE) for sign in (-1, 0, 1))
    return (
        torch.maximum((above - plain).abs(), (below - plain).abs()) + _ROUNDED_TWICE * plain.abs()
    )


def _is_float(values: Mapping[str, Tensor], name: str) -> bool:
    return values[name].is_floating_point()
