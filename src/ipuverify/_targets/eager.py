"""The `torch` target: the same cases on kernels and collectives that we did not write."""

from typing import Any

import torch

from ipuverify._device.calling import call_with, load_builder
from ipuverify._device.worker.program import Program
from ipuverify._targets.base import Target, Tensors, same_values


class TorchTarget(Target):
    """Its builders take every replica's inputs, stacked, and return their outputs likewise."""

    arithmetic = "ieee"

    def describe(self) -> dict[str, Any]:
        versions = {"torch": str(torch.__version__)}
        engine = "eager torch and gloo on the CPU"
        return {"engine": engine, "emulated": False, "chip": None, "versions": versions}

    def run(
        self, program: Program, inputs: Tensors, weights: Tensors, seed: int
    ) -> tuple[dict[str, torch.Tensor], list[str]]:
        given = {**inputs, **weights}
        copies = {name: tensor.clone() for name, tensor in given.items()}
        outputs = call_with(load_builder(program.builder), {**program.params, **copies})
        if not isinstance(outputs, dict):
            outputs = {program.outputs[0]: outputs}
        changed = [name for name in given if not same_values(given[name], copies[name])]
        return {
            name: outputs[name].detach() for name in program.outputs if name in outputs
        }, changed

    def close(self) -> None:
        """The process groups are shared, and last as long as the process."""


def connect(name: str, options: object) -> Target:
    return TorchTarget()
