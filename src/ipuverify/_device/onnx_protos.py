"""Reading and writing ONNX messages: the lines that made a node, its data, and what it reads."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
import traceback
from typing import BinaryIO

import onnx

_DEPTH = 16  # PopTransformer's matmul is six calls below the layer that asks for it
_HERE = os.path.dirname(os.path.abspath(__file__))
_BUILDERS = (
    os.path.join(_HERE, "emulator", ""),
    os.path.join(_HERE, "graphs", "poprt", "builder.py"),
    contextlib.__file__,
)
# These add nodes on their callers' behalf, as popxl's ops and addons' Linear do.
_WRAPPERS = re.compile(r"/torch/|/poptransformer/(ops/|utils/|layers/(linear|base_layer)\.py)")
_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in (\S+)', re.MULTILINE)
# Where torch's dynamo exporter keeps the same.
_DYNAMO_KEY = "pkg.torch.onnx.stack_trace"


def stack_now() -> str:
    """A traceback, for the `doc_string` of a node or an initializer that is being added."""
    frames = (
        f'File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in traceback.walk_stack(sys._getframe(1))
        if not frame.f_code.co_filename.startswith(_BUILDERS)
    )
    return "\n".join(reversed(list(itertools.islice(frames, _DEPTH))))


def lines_of(made: onnx.NodeProto | onnx.TensorProto) -> list[tuple[str, int, str]]:
    """The file, line and function that asked for it, then their callers. Empty if unknown."""
    properties = {entry.key: entry.value for entry in getattr(made, "metadata_props", ())}
    found = _FRAME.findall(properties.get(_DYNAMO_KEY, made.doc_string))
    # PopTransformer's examples import it from ../../
    lines = [
        (os.path.normpath(file), int(line), function) for file, line, function in reversed(found)
    ]
    return list(itertools.dropwhile(lambda line: _WRAPPERS.search(line[0]), lines)) or lines


def store_externally(tensor: onnx.TensorProto, data: bytes, file: BinaryIO) -> None:
    """As PopART does, which names the file as it was given. ONNX's helper refuses a full path."""
    place = {"location": file.name, "offset": file.tell(), "length": file.write(data)}
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def read_by(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from around them."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {info.name for info in graph.input} | {each.name for each in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        names += sorted(names_used(graph) - own)
    return [name for name in dict.fromkeys(names) if name]


def names_used(graph: onnx.GraphProto) -> set[str]:
    """What its nodes read, and its outputs."""
    return {info.name for info in graph.output}.union(*map(read_by, graph.node))
