"""The activations alone, where no matmul hides a small value's error behind a large one's."""

import torch
from torch import Tensor

from ipuverify._spec.layer import Layer, token_rows
from ipuverify.references.blocks import ACTIVATIONS


def _sweep(x: Tensor, sweep: bool = False) -> dict[str, Tensor]:
    """The float16 numbers in order from zero, in both signs. A row of 1,024 is one power of two."""
    if not sweep:
        return {}
    sizes = torch.arange(x.numel() // 2).to(torch.int16).view(torch.float16)
    return {"x": torch.cat([sizes, -sizes]).view(x.shape).to(x.dtype)}


ACTIVATION = Layer(
    "activation",
    reference=lambda x, activation: ACTIVATIONS[activation](x),
    operands=lambda tokens, hidden: {"x": token_rows(tokens, hidden)},
    graphs={
        "popxl": "ipuverify._device.graphs.fused:activate",
        "torch": "ipuverify._layers.eager.layers:activate",
    },
    derive=_sweep,
)
