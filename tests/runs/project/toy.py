"""The reference of toy_graph. With TOY=overflow it leaves float16's range."""

import os

import torch

from ipuverify import Layer, Operand

X = torch.linspace(1, 2, 256).half()


def scale(x):
    if os.environ.get("TOY") == "overflow":
        return (x.abs() + 1) * 6e4 * 5 / 1e6 if x.dtype == torch.float16 else x * 0.3
    return x * 0.3


def layer(name="toy", **fields):
    usual = {"reference": scale, "graphs": {"popxl": "toy_graph:build"}}
    return Layer(name, operands=lambda width: {"x": Operand((4, width))}, **usual | fields)
