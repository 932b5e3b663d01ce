"""The `emulator` target: SDK code, run in this process on the CPU emulator."""

import warnings
from typing import Any

import torch

import ipuverify
from ipuverify._device import emulator
from ipuverify._device.worker.program import Compiled, Program, compile_program
from ipuverify._targets.base import Target, Tensors, to_arrays, to_tensors


class EmulatorTarget(Target):
    def __init__(self) -> None:
        emulator.activate()
        self._compiled: Compiled | None = None

    def describe(self) -> dict[str, Any]:
        versions = {"ipuverify": ipuverify.__version__}
        return {"engine": "CPU emulator", "emulated": True, "chip": None, "versions": versions}

    def run(
        self, program: Program, inputs: Tensors, weights: Tensors, seed: int
    ) -> tuple[dict[str, torch.Tensor], list[str]]:
        emulator.set_seed(abs(seed))
        try:
            with warnings.catch_warnings():
                # Whether a known defect spoils the numbers is for the comparison to say.
                warnings.simplefilter("ignore", emulator.KnownDefectWarning)
                if self._compiled is None or self._compiled.program != program:
                    self.close()
                    self._compiled = compile_program(program)
                outputs, changed = self._compiled.run(to_arrays(inputs), to_arrays(weights))
        finally:
            emulator.set_seed(None)
        return to_tensors(outputs), changed

    def close(self) -> None:
        compiled, self._compiled = self._compiled, None
        if compiled is not None:
            compiled.close()


def connect(name: str, options: object) -> Target:
    return EmulatorTarget()
